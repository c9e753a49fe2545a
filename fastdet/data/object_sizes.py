"""How large a data set's objects are, in their images and in a network's input."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.data.dataset import RELATIVE, Dataset
from fastdet.data.images import upright_size

TINY = 8  # pixels, the finest stride of most models: a smaller object may hold no anchor's centre
SAMPLED_IMAGES = 300


class ObjectSizes(NamedTuple):
    """An object's size is the side of a square of its box's area. Crowd regions are none."""

    sizes: NDArray[np.float64]  # [M], in its image's pixels
    frames: NDArray[np.float64]  # [M, 2], that image's width and height

    @staticmethod
    def of(dataset: Dataset, frames: NDArray[np.float64]) -> "ObjectSizes":
        """`frames` has each image's width and height, or zeros to pass over it."""
        objects = dataset.objects
        kept = ~objects.is_crowd & (frames[objects.image, 0] > 0)
        own, declared = frames[objects.image[kept]], dataset.sizes[objects.image[kept]]
        sides = objects.boxes[kept, 2:] * own / np.where(declared.all(1, keepdims=True), declared, own)
        return ObjectSizes(np.sqrt(sides.prod(1)), own)

    @staticmethod
    def sampled(dataset: Dataset) -> "ObjectSizes":
        """Of evenly spaced images with objects. Where the labels give no size in pixels, their headers do."""
        labelled = np.unique(dataset.objects.image[~dataset.objects.is_crowd])
        frames = np.zeros_like(dataset.sizes)
        for image in labelled[:: len(labelled) // SAMPLED_IMAGES + 1]:
            declared, path = dataset.sizes[image], dataset.paths[image]
            if declared.all() and tuple(declared) != RELATIVE:
                frames[image] = declared
            elif path:
                frames[image] = upright_size(Path(path))
        return ObjectSizes.of(dataset, frames)

    def scales(self, input_size: tuple[int, int]) -> NDArray[np.float64]:  # [M]
        """By which each object's image is scaled to fit that height and width."""
        scales: NDArray[np.float64] = (input_size[::-1] / self.frames).min(1)
        return scales

    def share_under(self, pixels: int, input_size: tuple[int, int]) -> float:
        return float((self.sizes * self.scales(input_size) < pixels).mean())
