"""Training batches. Each is a function of the seed and its number alone, whichever worker or rank makes it."""

import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdet.data.augmentation import Augmentation, Source, render
from fastdet.data.dataset import Dataset, read_as_labelled
from fastdet.data.images import Pixels, scale_to_fit, scaled
from fastdet.data.sources import prefetched


class Batch(NamedTuple):
    images: Tensor  # [B, 3, H, W] uint8, channels last
    boxes: Tensor  # [B, G, 4] xyxy; G fits the fullest image
    labels: Tensor  # [B, G], -1 for padding


class Sources:
    """The images, scaled down to fit `size`, with their boxes.

    All is held in a few tensors. Workers then share them, where reading Python objects would copy their pages.
    """

    def __init__(self, dataset: Dataset, size: tuple[int, int], *, cache: bool) -> None:
        paths, objects = list(map(os.fsencode, dataset.image_paths())), dataset.objects
        self.size, self.count = size, len(paths)
        self.paths, self.path_starts = (
            torch.frombuffer(bytearray(b"".join(paths)), dtype=torch.uint8),
            _starts(list(map(len, paths))),
        )
        kept = np.flatnonzero(~objects.is_crowd)
        kept = kept[np.argsort(objects.image[kept], kind="stable")]
        corner, sides = objects.boxes[kept, :2], objects.boxes[kept, 2:]
        self.rows = torch.from_numpy(np.column_stack([corner, corner + sides, objects.label[kept]]))
        self.row_starts = _starts(np.bincount(objects.image[kept], minlength=self.count).tolist())
        self.declared = torch.from_numpy(dataset.sizes.copy())
        self.cache: Tensor | None = None
        if cache:
            self._fill_cache()

    def __getitem__(self, index: int) -> Source:
        if self.cache is None:
            pixels, frame = self._read(index)
        else:
            (height, width), frame = self.shapes.numpy()[index], self.declared.numpy()[index]
            pixels = self.cache.numpy()[index, : height * width * 3].reshape(height, width, 3)
        x, y = pixels.shape[1::-1] / frame
        return pixels, _part(self.rows, self.row_starts, index) * (x, y, x, y, 1)

    def _read(self, index: int) -> tuple[Pixels, NDArray[np.float64]]:
        """Also give the width and height that its boxes go by."""
        path, declared = _part(self.paths, self.path_starts, index), self.declared.numpy()[index]
        pixels = read_as_labelled(Path(os.fsdecode(path.tobytes())), declared)
        frame = declared if declared.all() else np.array(pixels.shape[1::-1], np.float64)
        scale = scale_to_fit(pixels, self.size)
        return scaled(pixels, scale) if scale < 1 else pixels, frame

    def _fill_cache(self) -> None:
        cache = torch.empty(self.count, self.size[0] * self.size[1] * 3, dtype=torch.uint8)
        self.shapes = torch.empty(self.count, 2, dtype=torch.int64)
        readers = (functools.partial(self._read, index) for index in range(self.count))
        for index, (pixels, frame) in enumerate(prefetched(readers, torch.get_num_threads(), 16)):
            cache.numpy()[index, : pixels.size] = pixels.ravel()
            self.shapes.numpy()[index], self.declared.numpy()[index] = pixels.shape[:2], frame
        self.cache = cache


def _starts(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)])


def _part(values: Tensor, starts: Tensor, index: int) -> NDArray[Any]:
    """Through NumPy, which indexes several times as fast."""
    return values.numpy()[slice(*starts.numpy()[index : index + 2])]


class Request(NamedTuple):
    """Which samples a batch holds."""

    seed: tuple[int, ...]
    places: range  # in the epoch
    images: list[int]
    size: tuple[int, int]
    augmentation: Augmentation


def make_batch(read: Callable[[int], Source], count: int, fill: int, request: Request) -> Batch:
    """`read` gives any of `count` images."""
    canvases, found = np.empty((len(request.places), *request.size, 3), np.uint8), []
    for canvas, place, image in zip(canvases, request.places, request.images, strict=True):
        random = np.random.default_rng([*request.seed, place])
        others = map(read, random.integers(count, size=4).tolist())
        found.append(torch.from_numpy(render(canvas, fill, read(image), others.__next__, request.augmentation, random)))
    rows = torch.nn.utils.rnn.pad_sequence(found, batch_first=True, padding_value=-1)
    return Batch(torch.from_numpy(canvases).permute(0, 3, 1, 2), rows[..., :4].float(), rows[..., 4].long())
