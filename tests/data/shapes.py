"""Small data sets of bright rectangles, in each format."""

import json

import cv2
import numpy as np

from tests.data.coco_files import write

NAMES = ["cat", "dog"]
WIDTH, HEIGHT = 80, 64


def picture(path, rows):
    """`rows` are label, x1, y1, x2, y2."""
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for label, left, top, right, bottom in rows:
        pixels[top:bottom, left:right, 2 * label] = 255
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), pixels)


def rows_of(image):
    return [(image % 2, 4 + 3 * image, 8, 36 + 3 * image, 40), (1, 60, 44, 76, 60)]


def voc_text(rows, size=(WIDTH, HEIGHT), extra=""):
    box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    objects = "".join(
        f"<object><name>{NAMES[label]}</name>{extra}{box.format(*rest)}</object>\n" for label, *rest in rows
    )
    return "<annotation><size><width>{}</width><height>{}</height></size>\n".format(*size) + f"{objects}</annotation>"


def voc(folder, images, split=""):
    for name, rows in enumerate(images):
        picture(folder / split / f"{name}.png", rows)
        (folder / split / f"{name}.xml").write_text(voc_text(rows))


def yolo(folder, images, split=""):
    (folder / "labels" / split).mkdir(parents=True)
    (folder / "classes.txt").write_text("\n".join(NAMES))
    for name, rows in enumerate(images):
        picture(folder / "images" / split / f"{name}.png", rows)
        lines = (
            f"{label} {(a + c) / 2 / WIDTH} {(b + d) / 2 / HEIGHT} {(c - a) / WIDTH} {(d - b) / HEIGHT}\n"
            for label, a, b, c, d in rows
        )
        (folder / "labels" / split / f"{name}.txt").write_text("".join(lines))


def coco(folder, images, split=""):
    """With the categories listed as 7 = dog, 3 = cat."""
    annotations = []
    for name, rows in enumerate(images):
        picture(folder / split / f"{name}.png", rows)
        annotations += (
            {"id": f"{name}.{place}", "image_id": name, "category_id": (3, 7)[label], "bbox": [a, b, c - a, d - b]}
            for place, (label, a, b, c, d) in enumerate(rows)
        )
    listed = [{"id": name, "file_name": f"{name}.png", "width": WIDTH, "height": HEIGHT} for name in range(len(images))]
    write(
        folder / split / "labels.json",
        {
            "images": listed,
            "annotations": annotations,
            "categories": [{"id": 7, "name": "dog"}, {"id": 3, "name": "cat"}],
        },
    )


FORMATS = [coco, yolo, voc]
MASK_FORMS = ["polygons", "runs", "compressed runs", "yolo"]


def triangles(folder, count, form, split="train"):
    """The upper left half of each rectangle, with its mask."""
    import pycocotools.mask

    (yolo if form == "yolo" else coco)(folder, images := list(map(rows_of, range(count))), split)
    masks = []
    for name, rows in enumerate(images):
        pixels, lines = np.zeros((HEIGHT, WIDTH, 3), np.uint8), []
        for label, a, b, c, d in rows:
            (rle,) = pycocotools.mask.frPyObjects(polygons := [[a, b, c, b, a, d]], HEIGHT, WIDTH)
            pixels[..., 2 * label] |= (bitmap := pycocotools.mask.decode(rle)) * 255
            runs = np.diff(np.flatnonzero(np.diff(bitmap.T.ravel())) + 1, prepend=0, append=bitmap.size).tolist()
            counts = runs if form == "runs" else rle["counts"].decode()
            masks.append(polygons if form == "polygons" else {"size": [HEIGHT, WIDTH], "counts": counts})
            lines.append(" ".join(map(str, [label, *np.divide(polygons[0], (WIDTH, HEIGHT) * 3)])))
        cv2.imwrite(str(folder / ("images" if form == "yolo" else "") / split / f"{name}.png"), pixels)
        if form == "yolo":
            (folder / "labels" / split / f"{name}.txt").write_text("\n".join(lines))
    if form != "yolo":
        content = json.loads((path := folder / split / "labels.json").read_text())
        for item, mask in zip(content["annotations"], masks, strict=True):
            item["segmentation"] = mask
        write(path, content)
    return folder
