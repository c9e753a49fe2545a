"""Training samples. Every change of geometry is one matrix, so each image is warped once, straight to its place."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from fastdet.data.images import Pixels, scale_to_fit
from fastdet.data.painting import Matrix, add_warped, matrix_of, shift_hsv

Rows = NDArray[np.float64]  # [G, 6]: xyxy, label, and the object's place among those of its image

SMALLEST_SIDE = 1  # of a box that is kept, in pixels
MIXED_SHARE = 0.5  # of the image that MixUp adds
_CORNERS = np.array([[0, 1], [2, 3], [0, 3], [2, 1]])  # of an xyxy box
_SIDES = np.array([[-1, -1], [0, -1], [-1, 0], [0, 0]])  # where a mosaic's tiles start, from where they meet


class Outlines(NamedTuple):
    """What an image has for the models that learn masks."""

    path: Path  # of the image
    masks: list[bytes]  # each object's, as JSON; or empty
    frame: NDArray[np.float64]  # the width and height that they go by
    stuff: Path | None
    background: int  # its class, where there is no stuff map


class Source(NamedTuple):
    pixels: Pixels
    rows: Rows
    outlines: Outlines | None = None


class Placement(NamedTuple):
    """Where an image went in a sample."""

    source: Source
    window: tuple[int, ...]  # xyxy, the part of it that was taken
    matrix: Matrix  # from the whole image to the canvas
    rows: Rows  # of the objects that show, on the canvas


class Augmentation(NamedTuple):
    """See Recipe, whose fields these are."""

    mosaic: float
    mixup: float
    scale: tuple[float, float]
    degrees: float
    shear: float
    translate: float
    hsv: float
    flip: float
    ssd: bool


def render(
    canvas: Pixels, fill: int, first: Source, another: Callable[[], Source], settings: Augmentation, random: Generator
) -> list[Placement]:
    """Paint a sample of `first`. `another()` reads an image at random."""
    canvas[:] = fill
    height, width = canvas.shape[:2]
    mirror = matrix_of(-1, 1, width, 0) if random.random() < settings.flip else np.eye(3)
    if settings.ssd:
        placed = [_expand_and_crop(canvas, fill, first, mirror, settings.scale, random)]
    elif random.random() < settings.mosaic:
        matrix, is_mixed = mirror @ _affine(width, height, settings, random), random.random() < settings.mixup
        placed = _mosaic(canvas, fill, first, another, matrix, 1 - MIXED_SHARE * is_mixed, random)
        if is_mixed:
            placed.append(_mix_up(canvas, fill, another(), random))
    else:
        placed = [_paste(canvas, fill, first, mirror @ _fit(first.pixels, canvas))]
    if random.random() < settings.hsv:
        (_distort if settings.ssd else _shift_hsv)(canvas, random)
    return placed


def _fit(pixels: Pixels, canvas: Pixels) -> Matrix:
    scale = scale_to_fit(pixels, canvas.shape)
    return matrix_of(scale, scale)


def _moved(boxes: NDArray[np.float64], matrix: Matrix, canvas: Pixels) -> NDArray[np.float64]:
    """The hulls of the moved boxes, cut to the canvas."""
    corners = boxes[:, _CORNERS] @ matrix[:2, :2].T + matrix[:2, 2]
    return _cut(np.concatenate([corners.min(1), corners.max(1)], 1), 0, canvas.shape[1::-1] * 2)


def _cut(values: NDArray[np.float64], low: ArrayLike, high: ArrayLike) -> NDArray[np.float64]:
    """On so few values `clip` takes twice as long, and a sample needs a dozen."""
    cut: NDArray[np.float64] = np.minimum(np.maximum(values, low), high)
    return cut


def _paste(
    canvas: Pixels,
    fill: int,
    source: Source,
    matrix: Matrix,
    window: NDArray[np.float64] | None = None,
    weight: float = 1,
) -> Placement:
    """Warp the image, or its part in `window` (xyxy), to where the canvas still has `weight` of its fill."""
    pixels, rows, _ = source
    size = pixels.shape[1::-1]
    x1, y1, x2, y2 = (0, 0, *size) if window is None else map(round, _cut(window, 0, size * 2).tolist())
    add_warped(canvas, pixels[y1:y2, x1:x2], matrix @ matrix_of(1, 1, x1, y1), fill, weight)
    rows = _cut(rows, (x1, y1, x1, y1, 0, 0), (x2, y2, x2, y2, math.inf, math.inf))
    rows = rows[(rows[:, 2] > rows[:, 0]) & (rows[:, 3] > rows[:, 1])]  # rotation would give an empty box an area
    rows[:, :4] = _moved(rows, matrix, canvas)
    rows = rows.compress((rows[:, 2:4] - rows[:, :2]).min(1) >= SMALLEST_SIDE, axis=0)
    return Placement(source, (x1, y1, x2, y2), matrix, rows)


def _affine(width: int, height: int, settings: Augmentation, random: Generator) -> Matrix:
    """YOLOX's: about the top left corner of a mosaic twice the size of the canvas."""
    angle, shear_x, shear_y, x, y = random.uniform(-1, 1, 5)
    angle, scale = math.radians(angle * settings.degrees), random.uniform(*settings.scale)
    rotation = scale * np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    shear_x, shear_y = (math.tan(math.radians(share * settings.shear)) for share in (shear_x, shear_y))
    matrix = matrix_of(1, 1, x * settings.translate * width, y * settings.translate * height)
    matrix[:2, :2] = np.array([[1, shear_y], [shear_x, 1]]) @ rotation
    return matrix


def _mosaic(
    canvas: Pixels,
    fill: int,
    first: Source,
    another: Callable[[], Source],
    matrix: Matrix,
    weight: float,
    random: Generator,
) -> list[Placement]:
    size = np.array(canvas.shape[1::-1], np.float64)
    meeting, found = random.uniform(0.5, 1.5, 2) * size, []
    quarters = _cut(meeting + np.stack([_SIDES, _SIDES + 1], 1) * size, 0, 2 * size).reshape(4, 4)
    for place, (left, top, right, bottom) in enumerate(_moved(quarters, matrix, canvas).tolist()):
        if left >= right or top >= bottom:
            continue  # out of sight, so never decoded
        source = another() if place else first
        scale = scale_to_fit(source.pixels, canvas.shape)
        corner = meeting + _SIDES[place] * scale * source.pixels.shape[1::-1]
        window = np.concatenate([-corner, 2 * size - corner]) / scale
        found.append(_paste(canvas, fill, source, matrix @ matrix_of(scale, scale, *corner), window, weight))
    return found


def _mix_up(canvas: Pixels, fill: int, source: Source, random: Generator) -> Placement:
    """Blend in an image at 0.5 to 1.5 times its size, cropped at random."""
    (height, width), jitter = canvas.shape[:2], random.uniform(0.5, 1.5)
    x, y = -random.random(2) * max(jitter - 1, 0) * (width, height)
    matrix = (
        matrix_of(jitter, jitter, x, y) if random.random() < 0.5 else matrix_of(-jitter, jitter, x + jitter * width, y)
    )
    return _paste(canvas, fill, source, matrix @ _fit(source.pixels, canvas), weight=MIXED_SHARE)


def _expand_and_crop(
    canvas: Pixels, fill: int, source: Source, mirror: Matrix, zoom: tuple[float, float], random: Generator
) -> Placement:
    """SSD's: expand, then crop so that some box overlaps enough, within `zoom`. Boxes centred in the crop stay."""
    pixels, rows, _ = source
    size = np.array(pixels.shape[1::-1], np.float64)
    extent = size * (random.uniform(1, max(1 / zoom[0], 1)) if random.random() < 0.5 else 1)
    origin, least_iou = (size - extent) * random.random(2), random.choice([np.nan, 0, 0.1, 0.3, 0.5, 0.7, 0.9])
    # Fifty tries at once.
    sides = random.uniform(min(1 / zoom[1], 1), 1, (50, 1, 2)) * extent
    low = origin + random.random((50, 1, 2)) * (extent - sides)
    centres, areas = (rows[:, :2] + rows[:, 2:4]) / 2, (rows[:, 2:4] - rows[:, :2]).prod(1)
    inside = np.minimum(centres - low, low + sides - centres).min(2) > 0
    shared = (np.minimum(rows[:, 2:4], low + sides) - np.maximum(rows[:, :2], low)).clip(0).prod(2)
    fits = (inside & (shared / (areas + sides.prod(2) - shared) >= least_iou)).any(1) & (
        sides.max((1, 2)) < 2 * sides.min((1, 2))
    )
    if fits.any():
        origin, extent, rows = low[fits.argmax(), 0], sides[fits.argmax(), 0], rows[inside[fits.argmax()]]
    scale = (canvas.shape[1::-1] / extent).min()
    return _paste(
        canvas,
        fill,
        source._replace(rows=rows),
        mirror @ matrix_of(scale, scale, *(-origin * scale)),
        np.hstack([origin, origin + extent]),
    )


def _in_hsv(canvas: Pixels, hue: float, change: Callable[[Pixels, float], object]) -> None:
    """OpenCV wraps a hue past 180, but a byte cannot go below 0. Read as RGB, the hues run the other way."""
    there, back = (cv2.COLOR_BGR2HSV, cv2.COLOR_HSV2BGR) if hue >= 0 else (cv2.COLOR_RGB2HSV, cv2.COLOR_HSV2RGB)
    change(hsv := cv2.cvtColor(canvas, there), abs(hue))
    cv2.cvtColor(hsv, back, canvas)


def _shift_hsv(canvas: Pixels, random: Generator) -> None:
    hue, saturation, value = np.trunc(random.uniform(-1, 1, 3) * (5, 30, 30) * random.integers(2, size=3))
    if hue or saturation or value:
        shift_hsv(canvas, hue, saturation, value)


def _distort(canvas: Pixels, random: Generator) -> None:
    """SSD's: hue, saturation, contrast and brightness, each half the time."""
    hue, saturation, contrast, brightness = random.uniform(-1, 1, 4) * (9, 0.5, 0.5, 32) * random.integers(2, size=4)
    gains = np.diag([1, 1 + saturation, 1 + contrast])
    _in_hsv(canvas, hue, lambda hsv, turn: cv2.transform(hsv, np.column_stack([gains, (turn, 0, brightness)]), hsv))
