"""The `check` command."""

import dataclasses
import functools
import hashlib
import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastdet.data.account import Account, LeftOut, Problem
from fastdet.data.dataset import RELATIVE, Dataset
from fastdet.data.object_sizes import TINY, ObjectSizes
from fastdet.data.reading import read_data, separate_splits
from fastdet.data.sources import prefetched
from fastdet.engine.progress import tracked

INPUT_SIDES = 416, 640, 1024  # the models' usual sizes


@dataclasses.dataclass(frozen=True)
class SizeSummary:
    """An object's size is the side of a square of its box's area."""

    percentiles: dict[str, float]  # the 10th, 50th and 90th, in the images' own pixels
    under_8_px: dict[str, float]  # the share of the objects, in a square input of each side


@dataclasses.dataclass(frozen=True)
class DataReport:
    images: int  # over all splits
    boxes: int  # usable ones, without crowd regions
    splits: dict[str, dict[str, int]]  # the same two for each
    classes: dict[str, int]  # the boxes of each
    object_sizes: dict[str, SizeSummary]  # of each split with objects in readable images
    problems: list[Problem]
    format: str
    left_out: list[LeftOut]
    title: str  # the format in words, with what its rows are
    problem_lines: list[str]  # one for each kind

    def as_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name not in ("title", "problem_lines")}
        problems = [problem._asdict() | {"file": str(problem.file)} for problem in self.problems]
        sizes = {name: vars(summary) for name, summary in self.object_sizes.items()}
        return fields | {"object_sizes": sizes, "problems": problems, "left_out": list(map(vars, self.left_out))}


def check(data: str | Path, format: str | None = None) -> DataReport:
    """Read every label and decode every image, and report what is wrong or left out.

    Args:
        data: A folder or file of labels, in any format that fastdet reads.
        format: coco, yolo, voc, labelme or cvat, where DATA has several; or yolo-box, yolo-polygon or yolo-pose.
    """
    labelled, counts, classes = read_data(data, format, every_image=True), {}, Counter[str]()
    account, object_sizes = labelled.account, {}
    for name, dataset in labelled.splits.items():
        labels = dataset.objects.label[~dataset.objects.is_crowd].tolist()
        counts[name] = {"images": len(dataset.image_ids), "boxes": len(labels)}
        classes.update(dict.fromkeys(dataset.class_names, 0) | Counter(dataset.class_names[label] for label in labels))
        objects = ObjectSizes.of(dataset, _check_images(name, dataset, account))
        if len(objects.sizes):
            object_sizes[name] = _summary(objects)
        dataset.check_masks(account, is_error=False)  # most models need no masks
    _report_copies(labelled.splits, account)
    return DataReport(
        images=sum(own["images"] for own in counts.values()),
        boxes=sum(own["boxes"] for own in counts.values()),
        splits=counts,
        classes=dict(classes),
        object_sizes=object_sizes,
        problems=account.problems,
        format=labelled.format,
        left_out=account.left_out,
        title=labelled.title,
        problem_lines=[
            *(f"error: {line}" for line in account.lines(errors=True)),
            *(f"warning: {line}" for line in account.lines(errors=False)),
        ],
    )


def _summary(objects: ObjectSizes) -> SizeSummary:
    return SizeSummary(
        percentiles={str(rank): round(float(np.percentile(objects.sizes, rank)), 1) for rank in (10, 50, 90)},
        under_8_px={str(side): round(objects.share_under(TINY, (side, side)), 4) for side in INPUT_SIDES},
    )


def _check_images(split: str, dataset: Dataset, account: Account) -> NDArray[np.float64]:
    """Give each one's width and height, or zeros if it cannot be read."""
    readers = [functools.partial(_size_of, dataset, index, path) for index, path in enumerate(dataset.paths)]
    sizes = list(tracked(prefetched(readers, torch.get_num_threads(), 16), len(readers), f"Checking {split}"))
    for size, path, name, declared in zip(sizes, dataset.paths, dataset.file_names, dataset.sizes, strict=True):
        if path is None or size is None:
            account.error(dataset.source, None, "the image {} is missing", name)
        elif isinstance(size, Exception):
            account.unreadable(path, size)
        elif declared.all() and tuple(declared) not in (RELATIVE, size):
            message = "it is {} x {}, but its labels say {:g} x {:g}; its boxes are scaled to fit"
            account.warn(path, None, message, *size, *declared)
    return np.array([size if isinstance(size, tuple) else (0, 0) for size in sizes], np.float64).reshape(-1, 2)


def _size_of(dataset: Dataset, index: int, path: str | None) -> tuple[int, ...] | Exception | None:
    try:
        return dataset.read_image(index, path).shape[1::-1] if path else None
    except (OSError, ValueError) as error:
        return error


def _report_copies(splits: dict[str, Dataset], account: Account) -> None:
    """Report images whose bytes are also in another split. Only files whose size is in two are read again.

    Reading has reported those that are the same file.
    """
    by_size = defaultdict[int, list[tuple[str, str]]](list)
    for split, dataset in separate_splits(splits).items():
        for path in dict.fromkeys(filter(None, dataset.paths)):
            if os.access(path, os.R_OK):
                by_size[os.path.getsize(path)].append((split, path))
    paths_of = {split: set(map(os.path.realpath, filter(None, own.paths))) for split, own in splits.items()}
    for size, alike in by_size.items():
        first: dict[bytes, tuple[str, str]] = {}
        for split, path in alike if size and len({split for split, _ in alike}) > 1 else ():
            other_split, other = first.setdefault(hashlib.sha256(Path(path).read_bytes()).digest(), (split, path))
            if other_split != split and os.path.realpath(path) not in paths_of[other_split]:
                message = "it is in {}, and is a copy of {} in {}, so a score on one flatters"
                account.warn(path, None, message, split, other, other_split)
