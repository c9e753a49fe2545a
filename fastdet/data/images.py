"""Images as the detectors take them: [H, W, 3] uint8, BGR."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[Any]


def read_image(path: Path, *, upright: bool = True) -> Pixels:
    """Grey is repeated, alpha dropped, and 16 bits cut to 8. `upright` applies the EXIF orientation."""
    data = np.fromfile(path, np.uint8)  # imread would pass off a truncated JPEG as whole
    if not data.size:
        raise ValueError(f"{path} is empty")
    try:
        pixels = cv2.imdecode(data, cv2.IMREAD_COLOR | (0 if upright else cv2.IMREAD_IGNORE_ORIENTATION))
    except cv2.error as error:
        raise ValueError(f"{path} cannot be decoded: {error.err}") from error
    if pixels is None:
        raise ValueError(f"{path} is truncated, damaged, or not an image that OpenCV reads")
    return pixels


def letterbox(pixels: Pixels, canvas: Pixels, fill: int) -> float:
    """Scale the image into the top left corner of the canvas, fill the rest, and return the scale."""
    scale: float = min(canvas.shape[0] / pixels.shape[0], canvas.shape[1] / pixels.shape[1])
    height, width = (max(int(side * scale), 1) for side in pixels.shape[:2])
    canvas[:height, :width] = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
    canvas[height:], canvas[:height, width:] = fill, fill
    return scale
