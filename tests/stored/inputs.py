"""What the stored files were made from. Changing any of it makes them stale, so only add to it."""

import functools
import json

import cv2
import numpy as np

from fastdet.models.catalogue import CATALOGUE

MODEL = "yolox-nano"
# An eighth as wide, so that its files are small enough to keep.
NARROW = CATALOGUE[MODEL]._replace(make=functools.partial(CATALOGUE[MODEL].make, width=2))

NAMES = ["dog", "cat"]
WIDTH, HEIGHT = 80, 64
# In no order, and each of the usual ways to sort them gives another.
TRAIN = ["b", "a10", "C", "a2", "a-1", "a", "a.b"]
VAL = ["z", "Y", "v 1"]


def objects_of(stem):
    """Give rows of label, left, top, right, bottom. One image has none, and some boxes cross the edge."""
    shift = 3 * [*TRAIN, *VAL].index(stem)
    return [] if stem == "a2" else [(shift % 2, 4.5 + shift, 8, 36 + shift, 40.25), (1, 58, 44, 71 + shift // 2, 60)]


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_image(path, stem, bits=8):
    pixels = np.full((HEIGHT, WIDTH, 3), 40 + [*TRAIN, *VAL].index(stem), np.uint8)
    for label, *box in objects_of(stem):
        left, top, right, bottom = map(int, box)
        pixels[top:bottom, left:right, 2 * label] = 160
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), pixels if bits == 8 else pixels.astype(np.uint16) << (bits - 8))


def triangle(left, top, right, bottom):
    return [left, top, right, top, left, bottom]


def write_coco(file, images, stems, *, polygons=False, bits=8):
    listed, annotations = [], []
    for place, stem in enumerate(stems):
        write_image(images / f"{stem}.png", stem, bits)
        listed.append(
            {"id": (image_id := place * 5 % 11), "file_name": f"{stem}.png", "width": WIDTH, "height": HEIGHT}
        )
        for label, left, top, right, bottom in objects_of(stem):
            annotations.insert(
                0,
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": (7, 3)[label],
                    "bbox": [left, top, right - left, bottom - top],
                    "iscrowd": int(stem == "C" and top == 8),
                }
                | ({"segmentation": [triangle(left, top, right, bottom)], "area": 99.5} if polygons else {}),
            )
    categories = [{"id": 7, "name": NAMES[0]}, {"id": 3, "name": NAMES[1]}]
    write_text(file, json.dumps({"images": listed, "annotations": annotations, "categories": categories}))


def write_yolo(images, labels, stems, *, polygons=False):
    for stem in stems:
        write_image(images / f"{stem}.png", stem)
        lines = []
        for label, left, top, right, bottom in objects_of(stem):
            box = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
            numbers = np.reshape(triangle(left, top, min(right, WIDTH), bottom) if polygons else box, (-1, 2))
            lines.append(" ".join([str(label), *(f"{share:.6f}" for share in (numbers / (WIDTH, HEIGHT)).flat)]))
        if lines:
            write_text(labels / f"{stem}.txt", "\n".join(lines))


def write_voc(images, labels, stems, *, polygons=False):
    for stem in stems:
        write_image(images / f"{stem}.png", stem)
        text = f"<filename>{stem}.png</filename><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n"
        for label, *box in objects_of(stem):
            sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
            points = "<x1>{}</x1><y1>{}</y1><x2>{}</x2><y2>{}</y2><x3>{}</x3><y3>{}</y3>".format(*triangle(*box))
            text += f"<object><name>{NAMES[label]}</name><difficult>{int(stem == 'C')}</difficult>"
            text += f"<bndbox>{sides}</bndbox>{f'<polygon>{points}</polygon>' * polygons}</object>\n"
        write_text(labels / f"{stem}.xml", f"<annotation>{text}</annotation>")


def _splits(held_out):
    return {"train": TRAIN} if held_out else {"train": TRAIN, "val": VAL}


def coco(folder, *, held_out=False, **options):
    for split, stems in _splits(held_out).items():
        write_coco(folder / "annotations" / f"instances_{split}2017.json", folder / f"{split}2017", stems, **options)
    return folder


def coco_by_roboflow(folder):
    for split, stems in ("train", TRAIN), ("valid", VAL[:2]), ("test", VAL[2:]):
        write_coco(folder / split / "_annotations.coco.json", folder / split, stems)
    return folder


def coco_file(folder):
    write_coco(folder / "result.json", folder / "images", TRAIN)
    return folder / "result.json"


def yolo_folders(folder, *, held_out=False, **options):
    write_text(folder / "classes.txt", "\n".join(NAMES))
    for split, stems in _splits(held_out).items():
        write_yolo(folder / "images" / split, folder / "labels" / split, stems, **options)
    return folder


def yolo_flat_without_names(folder):
    write_yolo(folder, folder, TRAIN)
    return folder


def yolo_subfolders(folder):
    """A folder's files come before, between and after its subfolders."""
    write_text(folder / "classes.txt", "\n".join(NAMES))
    for place, stems in {"": ["b", "C", "z"], "a": ["a10", "Y"], "a-b": ["a2", "a-1"], "a/B": ["a", "a.b"]}.items():
        write_yolo(folder / "images" / place, folder / "labels" / place, stems)
    return folder


def yolo_yaml(folder):
    """The training split is two folders, out of order."""
    for place, stems in ("second", TRAIN[:3]), ("first", TRAIN[3:]), ("valid", VAL):
        write_yolo(folder / place / "images", folder / place / "labels", stems)
    write_text(folder / "data.yaml", f"train: [second/images, first/images]\nval: ../valid/images\nnames: {NAMES}\n")
    return folder / "data.yaml"


def yolo_lists(folder, *, held_out=False, yaml=True):
    for split, stems in _splits(held_out).items():
        write_yolo(folder / "images", folder / "labels", stems)
        write_text(folder / f"{split}.txt", "".join(f"./images/{stem}.png\n" for stem in stems))
    if yaml:
        lists = "".join(f"{split}: {split}.txt\n" for split in _splits(held_out))
        write_text(folder / "data.yaml", f"{lists}names:\n  1: {NAMES[1]}\n  0: {NAMES[0]}\n")
    else:
        write_text(folder / "obj.names", "\n".join(NAMES))
    return folder


def voc_image_sets(folder, *, held_out=False, **options):
    for split, stems in _splits(held_out).items():
        write_voc(folder / "JPEGImages", folder / "Annotations", stems, **options)
        write_text(folder / "ImageSets" / "Main" / f"{split}.txt", "\n".join(stems))
    return folder


def voc_trainval(folder):
    voc_image_sets(folder)
    (folder / "ImageSets" / "Main" / "train.txt").unlink()
    write_text(folder / "ImageSets" / "Main" / "trainval.txt", "\n".join(VAL + TRAIN))
    return folder


def voc_folders(folder):
    for split, stems in _splits(held_out=False).items():
        write_voc(folder / split, folder / split, stems)
    return folder


def voc_unsplit(folder):
    write_voc(folder / "JPEGImages", folder / "Annotations", TRAIN)
    return folder


# Each writes a data set in a folder, and gives what to train on. Those with polygons are also hashed with their masks.
LAYOUTS = {
    "coco": coco,
    "coco, held out": functools.partial(coco, held_out=True),
    "coco, polygons": functools.partial(coco, polygons=True),
    "coco, polygons, held out": functools.partial(coco, polygons=True, held_out=True),
    "coco by Roboflow": coco_by_roboflow,
    "coco file": coco_file,
    "yolo folders": yolo_folders,
    "yolo folders, held out": functools.partial(yolo_folders, held_out=True),
    "yolo folders, polygons": functools.partial(yolo_folders, polygons=True),
    "yolo folders, polygons, held out": functools.partial(yolo_folders, polygons=True, held_out=True),
    "yolo, flat and without names": yolo_flat_without_names,
    "yolo subfolders": yolo_subfolders,
    "yolo yaml": yolo_yaml,
    "yolo yaml with lists": yolo_lists,
    "yolo yaml with lists, held out": functools.partial(yolo_lists, held_out=True),
    "darknet lists": functools.partial(yolo_lists, yaml=False),
    "voc ImageSets": voc_image_sets,
    "voc ImageSets, held out": functools.partial(voc_image_sets, held_out=True),
    "voc ImageSets, polygons": functools.partial(voc_image_sets, polygons=True),
    "voc trainval": voc_trainval,
    "voc folders": voc_folders,
    "voc unsplit": voc_unsplit,
}


def run_data(folder):
    """Of 12 bits, so that a run on it depends on how those become 8."""
    return coco(folder, bits=12)


def probes(folder):
    """Give images of several depths to predict on."""
    paths = [folder / f"{bits}.png" for bits in (8, 10, 12, 16)]
    for path in paths:
        write_image(path, "b", int(path.stem))
    return paths
