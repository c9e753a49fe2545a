"""TIFF's bands and orientations, several of which OpenCV gets wrong without a word."""

import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, TiffImagePlugin

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF's
_SHORT, _UNSPECIFIED, _ALPHA, _SEPARATE_PLANES = 3, 0, 2, 2


def read_tags(file: BinaryIO) -> Mapping[int, Any]:
    """Of the first page. `Image.open` would refuse float colours, and very large images."""
    try:
        header = file.read(16)
        tags = TiffImagePlugin.ImageFileDirectory_v2(header if b"+" in header[:4] else header[:8])
        file.seek(tags.next)
        tags.load(file)
        return dict(tags)
    except (OSError, SyntaxError, ValueError, OverflowError, struct.error):
        return {}  # the decoder will say that it is damaged


def has_8_bits(tags: Mapping[int, Any]) -> bool:
    is_unsigned = set(tags.get(ExifTags.Base.SampleFormat, [1])) == {1}
    return is_unsigned and max(tags.get(ExifTags.Base.BitsPerSample, [1])) <= 8


def check_bands(tags: Mapping[int, Any]) -> None:
    bands = tags.get(ExifTags.Base.SamplesPerPixel, 1)
    if has_8_bits(tags) or bands == 1:
        return
    if tags.get(ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES:
        raise ValueError("its bands of more than 8 bits are stored one after another; save it interleaved by pixel")
    if bands == 2:
        raise ValueError("it has two bands of more than 8 bits; save it with one or three")


def unmark_alpha(data: bytearray) -> None:
    """libtiff multiplies the colours by a band that is marked as alpha, which in aerial images is often infrared."""
    order, count = "<" if data.startswith(b"II") else ">", "Q" if b"+" in data[:4] else "I"
    (first_page,) = struct.unpack_from(order + count, data, struct.calcsize(order + count))
    marked, unmarked = (
        struct.pack(f"{order}HH{count}H", ExifTags.Base.ExtraSamples, _SHORT, 1, kind)
        for kind in (_ALPHA, _UNSPECIFIED)
    )
    if (start := data.find(marked, first_page)) >= 0:
        data[start : start + len(marked)] = unmarked


def as_stored(upright: NDArray[Any], tags: Mapping[int, Any]) -> NDArray[Any]:
    """Undo the orientation: 1 to 4 only mirror, and 5 to 8 do the same after swapping the axes."""
    orientation = tags.get(ExifTags.Base.Orientation, 1)
    mirrored = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}.get(orientation, ())
    pixels = np.flip(upright, mirrored)
    return pixels.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else pixels


def marks_alpha(tags: Mapping[int, Any]) -> bool:
    return tags.get(ExifTags.Base.ExtraSamples) == (_ALPHA,)
