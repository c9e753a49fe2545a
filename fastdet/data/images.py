"""Images as the detectors take them: [H, W, 3] uint8, BGR."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

Pixels = NDArray[Any]


def read_image(path: Path, *, upright: bool = True) -> Pixels:
    """Grey is repeated, alpha dropped, and more bits cut to 8. `upright` applies the EXIF orientation."""
    data = np.fromfile(path, np.uint8)  # imread would pass off a truncated JPEG as whole
    if not data.size:
        raise ValueError(f"{path} is empty")
    try:
        pixels = cv2.imdecode(
            data, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | (0 if upright else cv2.IMREAD_IGNORE_ORIENTATION)
        )
    except cv2.error as error:
        raise ValueError(f"{path} cannot be decoded: {error.err}") from error
    if pixels is None:
        raise ValueError(f"{path} is truncated, damaged, or not an image that OpenCV reads")
    pixels = pixels if pixels.dtype == np.uint8 else _to_8_bits(pixels)
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if pixels.ndim == 2 else pixels


def _to_8_bits(pixels: Pixels) -> Pixels:
    """Cameras put 10, 12 or 14 bits into 16 without saying so, and the top 8 of those would be black."""
    highest = float((pixels := np.nan_to_num(pixels, posinf=0).clip(0)).max())
    ranges = [1] * (pixels.dtype.kind == "f") + [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
    return cv2.convertScaleAbs(pixels, alpha=255 / next((top for top in ranges if highest <= top), highest))


def upright_size(path: Path) -> tuple[int, int]:
    """Give the width and height from the header alone."""
    try:
        with Image.open(path) as image:
            is_turned = (
                image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            )  # Pillow turns a TIFF itself
            return (image.height, image.width) if is_turned else image.size
    except (OSError, Image.DecompressionBombError):
        height, width = read_image(path).shape[:2]  # which says what is wrong
        return width, height


def scale_to_fit(pixels: Pixels, size: tuple[int, ...]) -> float:
    """`size` starts with the height and width."""
    return float(min(size[0] / pixels.shape[0], size[1] / pixels.shape[1]))


def scaled(pixels: Pixels, scale: float) -> Pixels:
    return cv2.resize(pixels, [max(int(side * scale), 1) for side in pixels.shape[1::-1]])


def letterbox(pixels: Pixels, canvas: Pixels, fill: int) -> float:
    """Scale the image into the top left corner of the canvas, fill the rest, and return the scale."""
    pixels = scaled(pixels, scale := scale_to_fit(pixels, canvas.shape))
    height, width = pixels.shape[:2]
    canvas[:height, :width], canvas[height:], canvas[:height, width:] = pixels, fill, fill
    return scale
