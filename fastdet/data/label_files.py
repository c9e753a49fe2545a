"""What the formats with one label file for each image share."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastdet.data.dataset import Dataset, Objects


class LabelledImage(NamedTuple):
    path: str
    label_file: str
    size: tuple[float, float]  # see Dataset.sizes
    rows: list[tuple[float, ...]]  # label, x, y, width, height, line
    masks: list[Any]


def dataset_of(source: Path, class_names: list[str], images: Sequence[LabelledImage]) -> Dataset:
    rows = np.array([row for image in images for row in image.rows], np.float64).reshape(-1, 6)
    owners = np.repeat(np.arange(len(images)), [len(image.rows) for image in images])
    label_files = [image.label_file for image in images]
    stems = [os.path.splitext(os.path.basename(image.path))[0] for image in images]
    return Dataset(
        source,
        list(range(len(class_names))),
        class_names,
        list(stems) if len(set(stems)) == len(stems) else list(range(len(images))),
        [image.path for image in images],
        np.array([image.size for image in images], np.float64).reshape(-1, 2),
        [Path()],
        Objects(owners, rows[:, 0].astype(np.int64), rows[:, 1:5], rows[:, 3] * rows[:, 4], np.zeros(len(rows), bool)),
        [mask for image in images for mask in image.masks],
        lambda index: (Path(label_files[owners[index]]), int(rows[index, 5]), "the box"),
    )
