"""Training batches. Each is a function of the seed and its number alone, whichever worker or rank makes it."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdet.contract.pixels import PERCENTILES, PixelRange
from fastdet.data.augmentation import Augmentation, Outlines, Source, render
from fastdet.data.dataset import Dataset, frame_of
from fastdet.data.depth import to_8_bits
from fastdet.data.images import Pixels, read_as_labelled, scale_to_fit, scaled
from fastdet.data.mask_painting import paint_masks
from fastdet.data.masks import as_json
from fastdet.data.sources import prefetched
from fastdet.losses.masks import Masks


class Batch(NamedTuple):
    images: Tensor  # [B, 3, H, W] uint8, channels last
    boxes: Tensor  # [B, G, 4] xyxy; G fits the fullest image
    labels: Tensor  # [B, G], -1 for padding
    masks: Masks | None = None

    def to(self, device: torch.device) -> "Batch":
        images, boxes, labels, *masks = (
            field.to(device, non_blocking=True) for field in (*self[:3], *(self.masks or ())) if field is not None
        )
        return Batch(images, boxes, labels, Masks(*masks) if masks else None)


class _Texts:
    """Byte strings, end to end in one tensor."""

    def __init__(self, texts: Iterable[bytes]) -> None:
        joined, ends = bytearray(b" "), [1]  # torch refuses an empty buffer
        for text in texts:
            joined += text
            ends.append(len(joined))
        self.joined, self.ends = torch.frombuffer(joined, dtype=torch.uint8), torch.tensor(ends)

    def __getitem__(self, index: int) -> bytes:
        return self.joined.numpy()[_span(self.ends, index)].tobytes()


class Sources:
    """The images, scaled down to fit `size`, with their boxes.

    All is held in a few tensors. Workers then share them, where reading Python objects would copy their pages.
    """

    def __init__(
        self,
        dataset: Dataset,
        size: tuple[int, int],
        *,
        cache: bool,
        masks: bool = False,
        stuff: bool = False,
        pixel_range: PixelRange = PERCENTILES,
    ) -> None:
        paths, objects = dataset.image_paths(), dataset.objects
        self.size, self.count, self.classes = size, len(paths), len(dataset.class_names)
        self.pixel_range = pixel_range
        self.paths = _Texts(map(os.fsencode, paths))
        kept = np.flatnonzero(~objects.is_crowd)
        kept = kept[np.argsort(objects.image[kept], kind="stable")]
        starts = np.cumsum([0, *np.bincount(objects.image[kept], minlength=self.count)])
        corner, sides = objects.boxes[kept, :2], objects.boxes[kept, 2:]
        places = np.arange(len(kept)) - starts[objects.image[kept]]
        self.rows = torch.from_numpy(np.column_stack([corner, corner + sides, objects.label[kept], places]))
        self.row_starts = torch.from_numpy(starts)
        self.masks = _Texts(as_json(dataset.stored_masks[row]) for row in kept.tolist()) if masks else None
        self.stuff = _Texts(map(os.fsencode, dataset.stuff_maps)) if stuff else None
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
        (x, y), span, outlines = pixels.shape[1::-1] / frame, _span(self.row_starts, index), None
        if self.masks:
            masks = [self.masks[row] for row in range(span.start, span.stop)]
            stuff = Path(os.fsdecode(self.stuff[index])) if self.stuff else None
            outlines = Outlines(Path(os.fsdecode(self.paths[index])), masks, frame, stuff, self.classes)
        return Source(pixels, self.rows.numpy()[span] * (x, y, x, y, 1, 1), outlines)

    def _read(self, index: int) -> tuple[Pixels, NDArray[np.float64]]:
        """Also give the width and height that its boxes go by."""
        declared = self.declared.numpy()[index]
        pixels = to_8_bits(read_as_labelled(Path(os.fsdecode(self.paths[index])), declared), self.pixel_range)
        frame = frame_of(declared, *pixels.shape[1::-1])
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


def _span(starts: Tensor, index: int) -> slice:
    """Through NumPy, which indexes several times as fast."""
    return slice(*starts.numpy()[index : index + 2])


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
        found.append(render(canvas, fill, source := read(image), others.__next__, request.augmentation, random))
    joined = [np.concatenate([np.empty((0, 6)), *(own.rows for own in placements)]) for placements in found]
    rows = torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, joined)), batch_first=True, padding_value=-1)
    masks = paint_masks(found, request.size) if source.outlines else None
    return Batch(torch.from_numpy(canvases).permute(0, 3, 1, 2), rows[..., :4].float(), rows[..., 4].long(), masks)
