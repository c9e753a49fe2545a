"""The `check` command."""

import dataclasses
import functools
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from fastdet.data.dataset import RELATIVE, Dataset
from fastdet.data.problems import Problem
from fastdet.data.reading import read_all
from fastdet.data.sources import prefetched
from fastdet.engine.progress import tracked


@dataclasses.dataclass(frozen=True)
class DataReport:
    images: int  # over all splits
    boxes: int  # usable ones, without crowd regions
    splits: dict[str, dict[str, int]]  # the same two for each
    classes: dict[str, int]  # the boxes of each
    problems: list[Problem]

    def as_json(self) -> dict[str, Any]:
        problems = [problem._asdict() | {"file": str(problem.file)} for problem in self.problems]
        return vars(self) | {"problems": problems}


def check(data: str | Path) -> DataReport:
    """Read every label and decode every image, and report what is wrong.

    Args:
        data: A COCO, YOLO or Pascal VOC folder or file.
    """
    problems, counts, classes = list[Problem](), {}, Counter[str]()
    for name, dataset in read_all(data, problems).items():
        labels = dataset.objects.label[~dataset.objects.is_crowd].tolist()
        counts[name] = {"images": len(dataset.image_ids), "boxes": len(labels)}
        classes.update(dict.fromkeys(dataset.class_names, 0) | Counter(dataset.class_names[label] for label in labels))
        readers = [
            functools.partial(_image_problem, dataset, index, path) for index, path in enumerate(dataset.found_images)
        ]
        problems += filter(
            None, tracked(prefetched(readers, torch.get_num_threads(), 16), len(readers), f"Checking {name}")
        )
        problems += (own._replace(is_error=False) for own in dataset.mask_problems())  # most models need no masks
    images, boxes = (sum(own[kind] for own in counts.values()) for kind in ("images", "boxes"))
    return DataReport(images, boxes, counts, dict(classes), problems)


def _image_problem(dataset: Dataset, index: int, file: str | None) -> Problem | None:
    if file is None:
        return Problem(dataset.source, None, f"the image {dataset.file_names[index]} is missing")
    path = Path(file)
    try:
        height, width = dataset.read_image(index, path).shape[:2]
    except (OSError, ValueError) as error:
        return Problem(path, None, f"it {str(error).removeprefix(f'{path} ')}")
    declared = tuple(dataset.sizes[index])
    if all(declared) and declared not in (RELATIVE, (width, height)):
        sizes = f"it is {width} x {height}, but its labels say {declared[0]:g} x {declared[1]:g}"
        return Problem(path, None, f"{sizes}; its boxes are scaled to fit", is_error=False)
    return None
