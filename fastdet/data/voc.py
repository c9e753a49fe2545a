"""Pascal VOC's format: an XML file for each image."""

import math
import os
import re
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from fastdet.data.dataset import Dataset
from fastdet.data.label_files import LabelledImage, dataset_of
from fastdet.data.layout import files_below, read_lines, split_of, standard_split, stem_key
from fastdet.data.problems import Problem
from fastdet.data.sources import IMAGE_SUFFIXES


def read_voc(folder: Path, files: list[str], problems: list[Problem]) -> dict[str, Dataset]:
    pictures = defaultdict(list)
    for path in files_below(folder, IMAGE_SUFFIXES):
        if "segmentation" not in os.path.relpath(path, folder).lower():  # VOC's masks have the images' names
            pictures[stem_key(os.path.basename(path))].append(path)
    classes: dict[str, tuple[int, str]] = {}  # by name in lower case: its label so far, and its first spelling
    images = list(filter(None, (_labelled(file, pictures, classes, problems) for file in files)))
    if len(files) > 1:
        unlabelled = {path for own in pictures.values() for path in own} - {image.path for image in images}
        problems += (
            Problem(Path(path), None, "it has no usable XML file, and is left out", False)
            for path in sorted(unlabelled)
        )

    final = {classes[key][0]: label for label, key in enumerate(sorted(classes))}
    for image in images:
        image.rows[:] = [(final[int(label)], *rest) for label, *rest in image.rows]
    names = [classes[key][1] for key in sorted(classes)]
    return {
        split: dataset_of(folder, names, own)
        for split, own in _splits(folder, images, len(files) > 1, problems).items()
    }


def _splits(
    folder: Path, images: list[LabelledImage], use_lists: bool, problems: list[Problem]
) -> dict[str, list[LabelledImage]]:
    splits: dict[str, list[LabelledImage]] = defaultdict(list)
    sets = (
        path
        for path in map(Path, files_below(folder, {".txt"}))
        if use_lists and path.parent.name.lower() in ("main", "imagesets")
    )
    lists = {standard_split(path.stem.lower()): path for path in sets}
    if "trainval" in lists:
        lists.setdefault("train", lists["trainval"])
    by_stem, taken = {stem_key(os.path.basename(image.label_file)): image for image in images}, set()
    for split in (split for split in ("val", "test", "train") if split in lists):  # trainval repeats val
        for number, line in enumerate(map(str.strip, read_lines(lists[split])), 1):
            name = PureWindowsPath(line).name.casefold()
            if image := by_stem.get(name) or by_stem.get(stem_key(name)):
                if not (lists[split].stem.lower() == "trainval" and image.path in taken):
                    splits[split].append(image)
                taken.add(image.path)
            elif line:
                problems.append(
                    Problem(lists[split], number, f"{line:.80} has no usable XML file", is_error=split != "test")
                )
    for image in images if not splits else ():
        splits[split_of(Path(image.label_file).parent.relative_to(folder))].append(image)
    return splits


def _labelled(
    file: str, pictures: dict[str, list[str]], classes: dict[str, tuple[int, str]], problems: list[Problem]
) -> LabelledImage | None:
    path = Path(file)
    try:
        root = ElementTree.fromstring(data := path.read_bytes().lstrip())
    except (ElementTree.ParseError, OSError, LookupError, ValueError) as error:
        problems.append(Problem(path, getattr(error, "position", [None])[0], f"it is not valid XML: {error}"))
        return None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        problems.append(Problem(path, None, f"it holds <{root.tag}>, not Pascal VOC's <annotation>"))
        return None
    # Its own name is the better guide: <filename> goes stale when files are renamed.
    written = PureWindowsPath((root.findtext("filename") or "").strip()).name
    if not (found := pictures.get(stem_key(path.name)) or pictures.get(stem_key(written))):
        problems.append(Problem(path, None, f"its image, {written or path.stem}, is missing"))
        return None
    picture = max(
        found,
        key=lambda own: (
            len(os.path.commonpath([own, file])),
            split_of(Path(own)) == split_of(path),
            own.endswith(written),
        ),
    )
    try:
        size = _number(root, "size/width"), _number(root, "size/height")
    except ValueError:
        size = 0, 0
    image = LabelledImage(picture, file, size if min(size) > 0 else (0, 0), [], [])

    lines = (
        number for number, line in enumerate(data.split(b"\n"), 1) for _ in re.findall(rb"(?i)<object[\s>/]", line)
    )
    for item in root.iter("object"):
        line, name = next(lines, 0), " ".join((item.findtext("name") or "").split())
        try:
            left, top, right, bottom = (_number(item, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax"))
            if not name:
                raise ValueError("it has no <name>")
        except ValueError as error:
            problems.append(Problem(path, line, f"the object is unusable: {error}"))
            continue
        label, _ = classes.setdefault(name.casefold(), (len(classes), name))
        image.rows.append((label, left, top, right - left, bottom - top, line))
        image.masks.append(_polygon(item))
    return image


def _number(parent: ElementTree.Element, tag: str) -> float:
    text = (parent.findtext(tag) or "").strip()
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+|\d+,\d{1,2})([eE][-+]?\d+)?", text) or not math.isfinite(
        value := float(text.replace(",", "."))
    ):
        raise ValueError(f"its <{tag}> is {text!r:.40}, not a number")
    return value


def _polygon(item: ElementTree.Element) -> list[list[float]] | None:
    """Roboflow and labelImg's relatives write <polygon> with <x1>, <y1> and so on."""
    points = item.find("polygon")
    try:
        return None if points is None else [[_number(points, point.tag) for point in points]]
    except ValueError:
        return None
