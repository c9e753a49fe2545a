"""What the formats with one label file for each image share."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.data.dataset import Dataset, Objects


class Labels(NamedTuple):
    owners: NDArray[np.int64]  # [M], into the images
    rows: NDArray[np.float64]  # [M, 6]: label, x, y, width, height, line
    masks: list[Any]  # see Dataset.stored_masks


def dataset_of(
    source: Path,
    class_names: list[str],
    paths: list[str],
    label_files: list[str],
    sizes: list[tuple[float, float]],  # see Dataset.sizes
    labels: Labels,
) -> Dataset:
    owners, rows, masks = labels
    stems = [os.path.splitext(os.path.basename(path))[0] for path in paths]
    return Dataset(
        source,
        list(range(len(class_names))),
        class_names,
        list(stems) if len(set(stems)) == len(stems) else list(range(len(paths))),
        paths,
        np.array(sizes, np.float64).reshape(-1, 2),
        [Path()],
        Objects(owners, rows[:, 0].astype(np.int64), rows[:, 1:5], rows[:, 3] * rows[:, 4], np.zeros(len(rows), bool)),
        masks,
        lambda index: (Path(label_files[owners[index]]), int(rows[index, 5]), "the box"),
    )
