"""Pascal VOC's format: an XML file for each image."""

import itertools
import math
import operator
import os
import re
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from fastdet.data.dataset import Dataset
from fastdet.data.label_files import Labels, dataset_of
from fastdet.data.layout import SPLIT_WORDS, files_below, read_lines, split_of, standard_split, stem_key
from fastdet.data.problems import Problem
from fastdet.data.sources import IMAGE_SUFFIXES


class LabelledImage(NamedTuple):
    path: str
    label_file: str
    size: tuple[float, float]  # see Dataset.sizes
    rows: list[tuple[float, ...]]  # see Labels
    masks: list[Any]


def read_voc(folder: Path, files: list[str], problems: list[Problem]) -> dict[str, Dataset]:
    pictures = defaultdict(list)
    for path in files_below(folder, IMAGE_SUFFIXES):
        if "segmentation" not in os.path.relpath(path, folder).lower():  # VOC's masks have the images' names
            pictures[stem_key(os.path.basename(path))].append(path)
    classes: dict[str, tuple[int, str]] = {}  # by name in lower case: its label so far, and its first spelling
    images = list(filter(None, (_labelled(file, pictures, classes, problems) for file in files)))
    owners: dict[str, str] = {}
    for image in images:
        if (other := owners.setdefault(image.path, image.label_file)) != image.label_file:
            problems.append(Problem(Path(image.label_file), None, f"its image, {image.path}, also goes with {other}"))
    if len(files) > 1:
        unlabelled = {path for own in pictures.values() for path in own} - owners.keys()
        problems += (
            Problem(Path(path), None, "it has no usable XML file, and is left out", False)
            for path in sorted(unlabelled)
        )

    final = {classes[key][0]: label for label, key in enumerate(sorted(classes))}
    for image in images:
        image.rows[:] = [(final[int(label)], *rest) for label, *rest in image.rows]
    names = [classes[key][1] for key in sorted(classes)]
    return {
        split: _dataset(folder, names, own) for split, own in _splits(folder, images, len(files) > 1, problems).items()
    }


def _dataset(folder: Path, names: list[str], images: list[LabelledImage]) -> Dataset:
    labels = Labels(
        np.repeat(np.arange(len(images)), [len(image.rows) for image in images]),
        np.array([row for image in images for row in image.rows], np.float64).reshape(-1, 6),
        [mask for image in images for mask in image.masks],
    )
    paths, files = [image.path for image in images], [image.label_file for image in images]
    return dataset_of(folder, names, paths, files, [image.size for image in images], labels)


def _splits(
    folder: Path, images: list[LabelledImage], use_lists: bool, problems: list[Problem]
) -> dict[str, list[LabelledImage]]:
    splits: dict[str, list[LabelledImage]] = defaultdict(list)
    by_stem, listed = defaultdict[str, dict[str, LabelledImage]](dict), set()
    for image in images:
        by_stem[stem_key(os.path.basename(image.label_file))][image.label_file] = image
    for split, path in _lists(folder) if use_lists else ():
        root = path.parents[2 if path.parent.name.lower() == "main" else 1]
        for number, line in enumerate(map(str.strip, read_lines(path)), 1):
            entry = PureWindowsPath(line)
            if namesakes := by_stem.get(entry.name.casefold()) or by_stem.get(stem_key(entry.name)):
                file = _nearest(list(namesakes), str(root / "Annotations" / entry.as_posix().lstrip("/")))
                if not (path.stem.lower() == "trainval" and file in listed):
                    splits[split].append(namesakes[file])
                listed.add(file)
            elif line:
                problems.append(Problem(path, number, f"{line:.80} has no usable XML file", is_error=split != "test"))
    unlisted = [image for image in images if image.label_file not in listed]
    if listed and unlisted:
        message = f"it is in no list of ImageSets, and is left out, as are {len(unlisted) - 1} more"
        problems.append(Problem(Path(unlisted[0].label_file), None, message, is_error=False))
    for image in () if listed else images:
        splits[split_of(Path(image.label_file).parent.relative_to(folder))].append(image)
    return splits


def _lists(folder: Path) -> list[tuple[str, Path]]:
    """VOCdevkit has a set for each year. trainval serves where train is missing, and comes last: it repeats val."""
    paths = (
        path for path in map(Path, files_below(folder, {".txt"})) if path.parent.name.lower() in ("main", "imagesets")
    )
    named = {(standard_split(path.stem.lower()), path.parent): path for path in paths}
    lists = [(split, path) for (split, _), path in named.items() if split in SPLIT_WORDS]
    return lists + [
        ("train", path)
        for (split, place), path in named.items()
        if split == "trainval" and ("train", place) not in named
    ]


def _nearest(namesakes: list[str], like: str) -> str:
    """Of files with one name, give that whose folders begin, and then end, most as those of `like` do."""

    def closeness(path: str) -> tuple[int, int]:
        own, other = (Path(name).parent.parts for name in (path, like))
        first, last = (sum(itertools.takewhile(bool, map(operator.eq, own[::way], other[::way]))) for way in (1, -1))
        return first, last

    return namesakes[0] if len(namesakes) == 1 else max(namesakes, key=closeness)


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
    picture = _nearest(sorted(found, key=lambda own: not own.endswith(written)), file)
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
