"""Labelled images, in columns."""

import dataclasses
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.data.images import Pixels, read_image

Id = int | str  # as the labels have it


class Objects(NamedTuple):
    image: NDArray[np.int64]  # [M], into the data set's images
    label: NDArray[np.int64]  # [M], into its classes
    boxes: NDArray[np.float64]  # [M, 4] xywh
    area: NDArray[np.float64]  # [M]
    is_crowd: NDArray[np.bool_]  # [M]


class Results(NamedTuple):
    """Detections on a data set."""

    image: NDArray[np.int64]  # [D]
    label: NDArray[np.int64]  # [D]
    boxes: NDArray[np.float64]  # [D, 4] xywh
    scores: NDArray[np.float64]  # [D]


@dataclasses.dataclass(frozen=True)
class Dataset:
    source: Path  # of the labels
    class_ids: list[Id]
    class_names: list[str]
    image_ids: list[Id]
    file_names: list[str]
    sizes: NDArray[np.float64]  # [N, 2] width and height as the labels declare them; 0 if they do not
    image_folders: list[Path]  # where to look, in order
    objects: Objects

    def image_paths(self) -> list[Path]:
        """Find every image, or say which are missing: a score on the others would mislead."""
        folders = [folder for folder in self.image_folders if folder.is_dir()]

        def find(file_name: str) -> Path | None:
            written = PureWindowsPath(file_name)  # it takes either separator
            places = (folder / name for name in (written.as_posix(), written.name) for folder in folders)
            return next(filter(Path.is_file, places), None)

        paths = list(map(find, self.file_names))
        if missing := [name for name, path in zip(self.file_names, paths, strict=True) if path is None]:
            raise FileNotFoundError(
                f"{len(missing)} of the {len(paths)} images of {self.source} are missing, such as {missing[0]!r}; "
                f"they belong in one of {', '.join(map(str, self.image_folders))}"
            )
        return list(filter(None, paths))

    def read_image(self, index: int, path: Path) -> Pixels:
        """Turn it as the labels saw it: a tool that ignores the EXIF orientation declares the stored size."""
        pixels, (width, height) = read_image(path), self.sizes[index]
        is_turned = (width - height) * (pixels.shape[1] - pixels.shape[0]) < 0
        return read_image(path, upright=False) if is_turned else pixels
