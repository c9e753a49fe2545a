"""Folders written from a table of their files, and the text of each format's labels."""

import json
import zlib
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

WIDTH, HEIGHT = 100, 80
BOX = (10, 20, 40, 40)  # xywh
CAT = [("cat", *BOX)]
ROW = "0 0.3 0.5 0.4 0.5\n"  # the same, as YOLO has it
IMAGE = object()  # stands for a picture that is like no other


def picture(path, size=(WIDTH, HEIGHT), orientation=None):
    blocks = np.random.default_rng(zlib.crc32(bytes(path))).integers(0, 256, (2, 2, 3), np.uint8)
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST).save(path, exif=exif)


def build(folder, files):
    """Write text, bytes, JSON, an `IMAGE`, or for a Path a link to it."""
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is IMAGE:
            picture(path)
        elif isinstance(content, Path):
            path.symlink_to(content)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder


def each(stems, patterns):
    """Repeat files for each stem, which takes the place of `*` in their names and text."""
    return {
        name.replace("*", stem): content.replace("*", stem) if isinstance(content, str) else content
        for stem in stems
        for name, content in patterns.items()
    }


def under(folder, files):
    return {str(Path(folder, name)): content for name, content in files.items()}


def yolo_files(stems, split="", rows=ROW):
    return each(stems, {f"images/{split}/*.png": IMAGE, f"labels/{split}/*.txt": rows})


def yolo_rows(objects, names):
    return "".join(
        f"{names.index(name)} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} {h / HEIGHT}\n"
        for name, x, y, w, h in objects
    )


def voc_xml(file_name="", objects=CAT, size=(WIDTH, HEIGHT), extra=""):
    items = "".join(
        f"<object><name>{escape(name)}</name>{extra}<bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
        for name, x, y, w, h in objects
    )
    sides = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation><filename>{escape(file_name)}</filename>{sides}\n{items}</annotation>\n"


def coco_json(images, names=("cat",), **changes):
    """`images` gives each file's objects, or only lists files that hold a cat. `changes` go into every annotation."""
    images = images if isinstance(images, dict) else dict.fromkeys(images, CAT)
    objects = [(image, item) for image, items in enumerate(images.values(), 1) for item in items]
    return {
        "images": [
            {"id": image, "file_name": file, "width": WIDTH, "height": HEIGHT} for image, file in enumerate(images, 1)
        ],
        "categories": [{"id": label, "name": name} for label, name in enumerate(names, 1)],
        "annotations": [
            {"id": id_, "image_id": image, "category_id": names.index(name) + 1, "bbox": box, "iscrowd": 0} | changes
            for id_, (image, (name, *box)) in enumerate(objects, 1)
        ],
    }


def labelme_shape(kind, points, label="cat", **more):
    return {"label": label, "points": points, "group_id": None, "shape_type": kind, "flags": {}} | more


def labelme_rectangles(objects):
    return [labelme_shape("rectangle", [[x, y], [x + w, y + h]], name) for name, x, y, w, h in objects]


def labelme_json(image_path, shapes=None, **changes):
    content = {"version": "5.5.0", "flags": {}, "shapes": labelme_rectangles(CAT) if shapes is None else shapes}
    size = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
    return json.dumps(content | {"imagePath": image_path, "imageData": None} | size | changes, indent=2)


def cvat_boxes(objects):
    return "".join(
        f'<box label={quoteattr(name)} occluded="0" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}" z_order="0"/>\n'
        for name, x, y, w, h in objects
    )


def cvat_image(name, shapes=None, subset=None):
    subset = f" subset={quoteattr(subset)}" if subset else ""
    shapes = cvat_boxes(CAT) if shapes is None else shapes
    return f'<image id="0" name={quoteattr(name)}{subset} width="{WIDTH}" height="{HEIGHT}">\n{shapes}</image>\n'


def cvat_xml(items, names=("cat",), scope="task"):
    labels = "".join(f"<label><name>{escape(name)}</name><attributes/></label>" for name in names)
    meta = f"<version>1.1</version>\n<meta><{scope}><name>pets</name><labels>{labels}</labels></{scope}></meta>\n"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n{meta}{"".join(items)}</annotations>\n'


def objects_of(dataset):
    """Give each image's path with its objects, in pixels and without crowd regions."""
    found = {str(path): [] for path in dataset.paths}
    assert len(found) == len(dataset.paths), "an image is there twice"
    objects = dataset.in_pixels().objects
    for image, label, box, is_crowd in zip(objects.image, objects.label, objects.boxes, objects.is_crowd, strict=True):
        if not is_crowd:
            found[str(dataset.paths[image])].append((dataset.class_names[label], *box.round(3).tolist()))
    return found
