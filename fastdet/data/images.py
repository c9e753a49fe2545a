"""Reading and scaling images. `depth.to_8_bits` makes them what the detectors take: [H, W, 3] uint8, BGR."""

import io
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from fastdet.data import tiff

Pixels = NDArray[Any]

_ALWAYS_8_BITS = {".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".avif"}
_PNG_SIGNATURE, _PNG_DEPTH_OFFSET = b"\x89PNG", 24


def read_image(path: Path, *, upright: bool = True) -> Pixels:
    """Give BGR without alpha, at the file's own depth. Grey is repeated if it has 8 bits, and otherwise [H, W].

    `upright` applies the file's orientation.
    """
    data = path.read_bytes()  # imread would pass off a truncated JPEG as whole
    if not data:
        raise ValueError(f"{path} is empty")
    try:
        if data[4:12] in (b"ftypavif", b"ftypavis"):
            pixels = _decode_avif(data, upright)
        elif data.startswith(tiff.SIGNATURES):
            pixels = _decode_tiff(data, upright)
        else:
            orientation = 0 if upright else cv2.IMREAD_IGNORE_ORIENTATION
            pixels = _decode(data, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH | orientation)
    except (cv2.error, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be decoded: {getattr(error, 'err', error)}") from error
    if pixels is None:
        raise ValueError(f"{path} is truncated, damaged, or not an image that OpenCV reads")
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if pixels.ndim == 2 and pixels.dtype == np.uint8 else pixels


def _decode(data: bytes | bytearray, flags: int) -> Pixels | None:
    return cv2.imdecode(np.frombuffer(data, np.uint8), flags)


def _decode_avif(data: bytes, upright: bool) -> Pixels | None:
    """By Pillow, since OpenCV ignores an AVIF's rotation."""
    try:
        with Image.open(io.BytesIO(data)) as image:
            turned = ImageOps.exif_transpose(image) if upright else image
            return cv2.cvtColor(np.asarray(turned.convert("RGB")), cv2.COLOR_RGB2BGR)
    except (OSError, SyntaxError, RuntimeError):
        return None


def _decode_tiff(data: bytes | bytearray, upright: bool) -> Pixels | None:
    tiff.check_bands(tags := tiff.read_tags(io.BytesIO(data)))
    if tiff.marks_alpha(tags):
        tiff.unmark_alpha(data := bytearray(data))
    if (pixels := _decode(data, cv2.IMREAD_UNCHANGED)) is None:  # no other flag takes four float bands
        return None
    if not upright:  # OpenCV turns a TIFF whatever the flags say
        pixels = tiff.as_stored(pixels, tags)
    return np.ascontiguousarray(pixels if pixels.ndim == 2 else pixels[..., :3])


def read_as_labelled(path: Path, declared: NDArray[np.float64]) -> Pixels:
    """Turn an image as its labels saw it: a tool that ignores the EXIF orientation declares the stored size."""
    pixels = read_image(path)
    is_turned = (declared[0] - declared[1]) * (pixels.shape[1] - pixels.shape[0]) < 0
    return read_image(path, upright=False) if is_turned else pixels


def may_be_deep(path: Path) -> bool:
    """Tell from the name or the header alone whether an image may have more than 8 bits."""
    if path.suffix.lower() in _ALWAYS_8_BITS:
        return False
    with path.open("rb") as file:
        header = file.read(_PNG_DEPTH_OFFSET + 1)
        if header.startswith(tiff.SIGNATURES):
            file.seek(0)
            return not tiff.has_8_bits(tiff.read_tags(file))
    return not header.startswith(_PNG_SIGNATURE) or header[-1] > 8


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


def letterbox(pixels: Pixels, canvas: Pixels, fill: int | tuple[int, int, int]) -> float:
    """Scale the image into the top left corner of the canvas, fill the rest, and return the scale."""
    pixels = scaled(pixels, scale := scale_to_fit(pixels, canvas.shape))
    height, width = pixels.shape[:2]
    row = np.full(canvas.shape[1:], fill, np.uint8)  # NumPy repeats a row much faster than a pixel
    canvas[:height, :width], canvas[height:], canvas[:height, width:] = pixels, row, row[width:]
    return scale
