"""What VOC, LabelMe and CVAT share: shapes that are drawn in pixels, and name their classes."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import hotcoco.mask
import numpy as np
from numpy.typing import NDArray

from fastdet.data.account import Account
from fastdet.data.dataset import Dataset, Objects, ids_of
from fastdet.data.formats.claim import Claim, Evidence, Reading, by_folder, sample_of
from fastdet.data.formats.lists import splits_by_lists
from fastdet.data.formats.places import splits_by_folders
from fastdet.data.layout import head_of
from fastdet.data.masks import MOST_PIXELS
from fastdet.data.pairing import folder_of

ELLIPSE_CORNERS = 32  # a multiple of 4, so that an upright one's box is exact


class Shape(NamedTuple):
    name: str
    box: tuple[float, float, float, float]  # xywh
    line: int = 0
    mask: Any = None  # see Dataset.stored_masks
    group: object = None  # polygons of one class and group are the parts of one object


class LabelledImage(NamedTuple):
    label_file: str
    written: str  # the image's path, as that file has it
    size: tuple[float, float]  # see Dataset.sizes
    shapes: list[Shape]
    path: str | None = None  # where it was found


# Gives None for a file of another format, and raises OSError or ValueError for one that cannot be parsed.
Parser = Callable[[str, Account], LabelledImage | None]


def survey_files(evidence: Evidence, suffix: str, parse: Parser, mark: bytes) -> Claim | None:
    """For a format with a file for each image. `mark` is a pattern by which even a damaged one is known."""

    def stated_image(file: str) -> str | None:
        try:
            image = parse(file, Account())
        except (OSError, ValueError):
            return "" if re.search(mark, head_of(file)) else None
        return image.written if image else None

    files, images, claimed = evidence.inventory.label_files(suffix), 0.0, []
    for own in by_folder(files).values():
        sample = sample_of(own)
        if stated := {file: name for file in sample if (name := stated_image(file)) is not None}:
            found = sum(any(map(evidence.index.has_namesake, names)) for names in stated.items())
            images += len(own) * found / len(sample)
            claimed += own
    return Claim(round(images), claimed, lambda: _read_files(evidence, files, claimed, parse)) if claimed else None


def _read_files(evidence: Evidence, files: list[str], claimed: list[str], parse: Parser) -> Reading:
    account, parsed, label_folders = Account(), dict[str, LabelledImage](), set(map(folder_of, claimed))
    for file in files:
        try:
            if image := parse(file, account):
                parsed[file] = image
        except (OSError, ValueError) as error:
            if folder_of(file) in label_folders or evidence.index.has_namesake(file):
                account.unreadable(file, error)
    pairs = evidence.index.pair({file: image.written for file, image in parsed.items()}, account)
    for file in pairs.orphans:
        account.error(
            file, None, "its image, {}, is missing", os.path.basename(parsed[file].written) or Path(file).stem
        )
    image_of = {file: path for path, file in pairs.label_files.items()}
    images = {file: image._replace(path=image_of[file]) for file, image in parsed.items() if file in image_of}
    account.settled.update(images)

    names, inventory = class_names(images.values()), evidence.inventory
    splits = (
        None if inventory.given else splits_by_lists(evidence, {own: image_of[own] for own in images}, names, account)
    )
    if splits is None:
        by_image = splits_by_folders(inventory, {image_of[file]: file for file in images}, names, account)
        splits = {split: [pairs.label_files[path] for path in paths] for split, paths in by_image.items()}
    source = Path(inventory.root)
    return Reading(
        {name: dataset_of(source, names, [images[file] for file in own]) for name, own in splits.items()}, account
    )


def class_names(images: Iterable[LabelledImage], declared: Sequence[str] = ()) -> list[str]:
    """Those declared, and then the others sorted. Spellings that differ only in case are one class."""
    spellings: dict[str, str] = {}
    for name in *declared, *(shape.name for image in images for shape in image.shapes):
        spellings.setdefault(name.casefold(), name)
    first = dict.fromkeys(name.casefold() for name in declared)
    return [spellings[key] for key in (*first, *sorted(spellings.keys() - first.keys()))]


def dataset_of(source: Path, names: list[str], images: list[LabelledImage]) -> Dataset:
    label_of: Mapping[str, int] = {name.casefold(): label for label, name in enumerate(names)}
    shapes = [shape for image in images for shape in image.shapes]
    owners = np.repeat(np.arange(len(images)), [len(image.shapes) for image in images])
    labels = np.array([label_of[shape.name.casefold()] for shape in shapes], np.int64)
    boxes = np.array([shape.box for shape in shapes], np.float64).reshape(-1, 4)
    files, lines = [image.label_file for image in images], np.array([shape.line for shape in shapes])
    file_names = [image.path or image.written for image in images]
    return Dataset(
        source=source,
        class_ids=list(range(len(names))),
        class_names=names,
        image_ids=ids_of(file_names),
        file_names=file_names,
        paths=[image.path for image in images],
        sizes=np.array([image.size for image in images], np.float64).reshape(-1, 2),
        objects=Objects.of_boxes(owners, labels, boxes),
        stored_masks=[shape.mask for shape in shapes],
        origin=lambda index: (Path(files[owners[index]]), int(lines[index]) or None, "the box"),
    )


def box_around(points: NDArray[np.float64]) -> tuple[float, float, float, float]:
    if points.ndim != 2 or points.shape[1] != 2 or not points.size or not np.isfinite(points).all():
        raise ValueError("its points must be finite numbers, in pairs of x and y")
    (left, top), (right, bottom) = points.min(0).tolist(), points.max(0).tolist()
    return left, top, right - left, bottom - top


def polygon(name: str, points: NDArray[np.float64], line: int = 0, group: object = None) -> Shape:
    return Shape(name, box_around(points), line, [points.ravel().tolist()], group)


def turned(points: NDArray[np.float64], degrees: float) -> NDArray[np.float64]:
    """Clockwise on the screen, about their mean. The rounding makes quarter turns exact."""
    cos, sin, centre = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), points.mean(0)
    result: NDArray[np.float64] = ((points - centre) @ [[cos, sin], [-sin, cos]] + centre).round(9)
    return result


def corners_of(x: float, y: float, width: float, height: float) -> NDArray[np.float64]:
    return np.array([[x, y], [x + width, y], [x + width, y + height], [x, y + height]])


def ellipse(x: float, y: float, radius_x: float, radius_y: float) -> NDArray[np.float64]:
    angles = np.linspace(0, 2 * math.pi, ELLIPSE_CORNERS, endpoint=False)
    return np.column_stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)]).round(9)


def painted(
    name: str, patch: NDArray[np.bool_], left: int, top: int, size: tuple[float, float], line: int = 0
) -> Shape:
    """A mask that is given inside its box."""
    width, height = map(round, size)
    if not 0 < width * height <= MOST_PIXELS:
        raise ValueError(f"a mask needs its image's size, of up to {MOST_PIXELS} pixels")
    rows, columns = np.nonzero(patch)
    rows, columns = rows + top, columns + left
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    whole = np.zeros((height, width), np.uint8, order="F")
    whole[rows[is_inside], columns[is_inside]] = 1
    rle = hotcoco.mask.encode(whole)
    x, y, box_width, box_height = map(float, hotcoco.mask.to_bbox(rle))
    counts = rle["counts"].decode() if isinstance(rle["counts"], bytes) else rle["counts"]
    return Shape(name, (x, y, box_width, box_height), line, {"size": [height, width], "counts": counts})


def joined_groups(shapes: Iterable[Shape]) -> list[Shape]:
    objects: dict[object, Shape] = {}
    for place, shape in enumerate(shapes):
        key = place if shape.group is None else (shape.name, str(shape.group))
        if first := objects.get(key):
            box = box_around(np.vstack([corners_of(*first.box), corners_of(*shape.box)]))
            shape = first._replace(box=box, mask=first.mask + shape.mask)
        objects[key] = shape
    return list(objects.values())
