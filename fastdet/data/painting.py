"""The CPU kernels that paint training samples in place. Every instruction set gives the same bytes."""

import numpy as np
import torch
from numpy.typing import NDArray

from fastdet.backends import launch_on_cpu
from fastdet.data.images import Pixels

Matrix = NDArray[np.float64]  # [3, 3], between coordinates in which a pixel's corner is whole

_LONGEST_SIDE = 2**24  # float32 tells no further pixels apart
_MOST_BYTES = 2**31  # offsets in an image are int32


def matrix_of(scale_x: float, scale_y: float, x: float = 0, y: float = 0) -> Matrix:
    return np.array([[scale_x, 0, x], [0, scale_y, y], [0, 0, 1]], np.float64)


def add_warped(canvas: Pixels, image: Pixels, matrix: Matrix, fill: int, weight: float = 1) -> None:
    """Move the image by `matrix`, bilinearly, and add `weight` times its difference from `fill` to the canvas.

    On a canvas of `fill`, that pastes it, and blends its edges with those of its neighbours.
    """
    _check("image", image)
    if not 0 <= weight <= 1 or not 0 <= fill <= 255:
        raise ValueError(f"weight is {weight} and fill {fill}, but they must be from 0 to 1 and from 0 to 255")
    (a, b, x), (c, d, y) = matrix[:2].tolist()
    if not (determinant := a * d - b * c) or not image.size:
        return
    if min(image.shape[:2]) < 2:  # the kernel reads 2 x 2 pixels at a time
        image = np.pad(image, [(0, 1), (0, 1), (0, 0)], constant_values=fill)
    is_packed = image.strides[1:] == (3, 1) and 3 * image.shape[1] <= image.strides[0] < _MOST_BYTES / len(image)
    if not is_packed or not image.flags.writeable:  # torch warns of a read-only array
        image = image.copy()
    # The inverse, between pixels' centres.
    axes = (d / determinant, -b / determinant), (-c / determinant, a / determinant)
    inverse = (part for p, q in axes for part in (p, q, p * (0.5 - x) + q * (0.5 - y) - 0.5))
    _paint("add_warped", canvas, torch.from_numpy(image), *inverse, fill, weight)


def shift_hsv(canvas: Pixels, hue: float, saturation: float, value: float) -> None:
    """Add these in OpenCV's units: the hue wraps at 180, and the others stay from 0 to 255."""
    _paint("shift_hsv", canvas, (hue / 30 - 1) % 6 + 1, saturation, value)


def _paint(kernel: str, canvas: Pixels, *fields: object) -> None:
    _check("canvas", canvas)
    if not canvas.flags.c_contiguous or not canvas.flags.writeable:
        raise ValueError("canvas must be contiguous and writeable, since it is painted in place")
    launch_on_cpu(kernel, torch.from_numpy(canvas), *canvas.shape[:2], *fields)


def _check(name: str, pixels: Pixels) -> None:
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise ValueError(f"{name} is {pixels.dtype} of shape {list(pixels.shape)} but must be uint8 of [H, W, 3]")
    if max(pixels.shape) >= _LONGEST_SIDE or pixels.size >= _MOST_BYTES // 2:
        raise ValueError(f"{name} has shape {list(pixels.shape)}, which is too large to paint; scale it down")
