"""A training sample's masks and semantic map, moved by the very matrices that moved its images."""

import json
from pathlib import Path

import cv2
import hotcoco.mask
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from fastdet.data.augmentation import Outlines, Placement
from fastdet.data.images import Pixels
from fastdet.data.masks import as_rle
from fastdet.data.painting import Matrix, matrix_of
from fastdet.losses.masks import SEMANTIC_STRIDE, STUFF_CLASSES, Masks

PATCH = 128  # a larger object is scaled down to fit, which still leaves four pixels for each of its 28 x 28 targets
UNLABELLED = 255  # in a stuff map

# From the canvas to the semantic map, whose cells sit on every eighth pixel.
_TO_CELLS = matrix_of(*[1 / SEMANTIC_STRIDE] * 2, *[0.5 - 0.5 / SEMANTIC_STRIDE] * 2)


def paint_masks(samples: list[list[Placement]], size: tuple[int, int]) -> Masks:
    most = max(sum(len(placement.rows) for placement in placements) for placements in samples)
    canvas = np.array(size[::-1])
    patch = np.minimum(canvas, PATCH)
    patches = np.zeros((len(samples), most, *patch[::-1]), bool)
    frames = np.full((len(samples), most, 4), np.nan, np.float32)
    semantic = np.full((len(samples), *-(-canvas[::-1] // SEMANTIC_STRIDE)), -1, np.int32)
    for placements, own_patches, own_frames, cells in zip(samples, patches, frames, semantic, strict=True):
        for placement in reversed(placements):  # so that MixUp's image, the last, lies lowest
            _paint_ground(cells, placement)
        objects = ((placement, row) for placement in placements for row in placement.rows)
        for index, (placement, row) in enumerate(objects):
            has_stuff = bool(_outlines(placement).stuff)
            if (found := _object_of(placement, int(row[5]))) is None:
                if not has_stuff:
                    x1, y1, x2, y2 = np.ceil(row[:4] / SEMANTIC_STRIDE).astype(int)
                    cells[y1:y2, x1:x2] = -1
                continue
            bitmap, matrix = found
            # Whole pixels, with an empty one all round, except at the canvas's edge.
            low = np.floor(row[:2]) - 1
            sides = np.clip(np.ceil(row[2:4]) + 1 - low, patch, canvas)
            low = np.clip(low, 0, canvas - sides)
            own_frames[index] = *low, *(low + sides)
            to_patch = matrix_of(*(patch / sides), *(-low * patch / sides))
            own_patches[index] = _warped(bitmap, to_patch @ matrix, patch[::-1].tolist(), cv2.INTER_LINEAR) > 127
            if not has_stuff:
                cells[_warped(bitmap, _TO_CELLS @ matrix, cells.shape, cv2.INTER_LINEAR) > 127] = row[4]
    return Masks(*map(torch.from_numpy, (patches, frames, semantic)))


def _outlines(placement: Placement) -> Outlines:
    assert placement.source.outlines, "the sources were made with masks"
    return placement.source.outlines


def _object_of(placement: Placement, number: int) -> tuple[Pixels, Matrix] | None:
    """Give what shows of its mask, as 0 and 255, and the way from there to the canvas."""
    outlines = _outlines(placement)
    if not (text := outlines.masks[number]):
        return None
    try:
        rle = as_rle(json.loads(text), outlines.frame, placement.source.pixels.shape[1::-1])
    except ValueError as error:
        raise ValueError(f"object {number + 1} of {outlines.path} is unusable: {error}") from error
    x, y, width, height = hotcoco.mask.to_bbox(rle)
    bitmap, matrix = _visible(hotcoco.mask.decode(rle), placement, (x, y, x + width, y + height))
    return np.ascontiguousarray(bitmap) * np.uint8(255), matrix


def _paint_ground(cells: NDArray[np.int32], placement: Placement) -> None:
    """Paint the stuff map, or else the background's class."""
    outlines = _outlines(placement)
    ground = (
        _read_stuff(outlines.stuff)
        if outlines.stuff
        else np.broadcast_to(np.uint8(0), placement.source.pixels.shape[:2])
    )
    bitmap, matrix = _visible(ground, placement, (0, 0, *ground.shape[::-1]))
    shown = _warped(bitmap + np.uint8(1), _TO_CELLS @ matrix, cells.shape, cv2.INTER_NEAREST)  # UNLABELLED wraps to 0
    cells[shown > 0] = shown[shown > 0] - 1 if outlines.stuff else outlines.background


def _read_stuff(path: Path) -> Pixels:
    try:
        with Image.open(path) as image:  # OpenCV would give a palette's colours, not its numbers
            classes = np.asarray(image)
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"the stuff map {path} cannot be read: {error}") from error
    if classes.ndim != 2 or ((classes >= STUFF_CLASSES) & (classes != UNLABELLED)).any():
        raise ValueError(
            f"the stuff map {path} must have one channel, of classes under {STUFF_CLASSES}, or {UNLABELLED} for none"
        )
    return classes.astype(np.uint8)


def _visible(bitmap: Pixels, placement: Placement, bounds: tuple[float, ...]) -> tuple[Pixels, Matrix]:
    """Cut a map of the whole image, at any resolution, to `bounds` and to the placement's window."""
    scale = np.divide(placement.source.pixels.shape[1::-1], bitmap.shape[::-1])
    window = np.round(placement.window / np.tile(scale, 2))
    (x1, y1), (x2, y2) = np.maximum(window, bounds)[:2].astype(int), np.minimum(window, bounds)[2:].astype(int)
    return bitmap[y1:y2, x1:x2], placement.matrix @ matrix_of(*scale, *(scale * (x1, y1)))


def _warped(bitmap: Pixels, matrix: Matrix, shape: tuple[int, ...], interpolation: int) -> Pixels:
    if not bitmap.size:
        return np.zeros(shape, np.uint8)
    between_centres = matrix_of(1, 1, -0.5, -0.5) @ matrix @ matrix_of(1, 1, 0.5, 0.5)
    return cv2.warpAffine(bitmap, between_centres[:2], shape[::-1], flags=interpolation)
