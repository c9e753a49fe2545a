"""Labelled masks. They are most of a large set's labels, so they stay as compact as they were read until needed."""

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

import hotcoco.mask
import msgspec
import numpy as np
from numpy.typing import ArrayLike

Rle = dict[str, Any]  # COCO's: "size" as [height, width], and "counts" of the runs down each column

MOST_PIXELS = 2**30  # as for images


def unpacked(stored: Any) -> Any:
    """Give polygons or COCO's run lengths, or None, from those, their JSON, or one polygon's points."""
    if isinstance(stored, np.ndarray):
        return [stored.ravel().tolist()]
    return (json.loads(bytes(stored)) if isinstance(stored, msgspec.Raw) else stored) or None


def as_json(stored: Any) -> bytes:
    """Empty where there is no mask. A stray click, which leaves a polygon of under three points, is none."""
    text = bytes(stored) if isinstance(stored, msgspec.Raw) else json.dumps(unpacked(stored)).encode()
    return text if text.count(b",") >= 5 or b"counts" in text else b""


def detached(stored: Any) -> Any:
    """A view would keep all the other masks in memory."""
    return stored.copy() if isinstance(stored, np.ndarray | msgspec.Raw) else stored


def as_rle(mask: Any, frame: ArrayLike, size: tuple[int, int] | None = None) -> Rle:
    """`frame` is the width and height that the mask goes by. Polygons are drawn at `size`, by default that too."""
    width, height = np.asarray(frame).round().astype(int).tolist()
    with _explained():
        if isinstance(mask, dict):
            return _checked(mask, width, height)
        sides = np.array(size or (width, height))
        _check_pixels(*sides.tolist())
        # Drawing takes a step for each pixel of an edge.
        points = (np.reshape(own, (-1, 2)) * (sides / frame if size else 1) for own in _polygons(mask))
        parts = [hotcoco.mask.fr_poly(own.clip(-sides, 2 * sides).ravel().tolist(), *sides[::-1]) for own in points]
        return _checked(hotcoco.mask.merge(parts), *sides.tolist())


def check_mask(mask: Any, frame: list[float]) -> None:
    """Refuse what `as_rle` would. A `frame` of 0 is unknown."""
    with _explained():
        if isinstance(mask, dict):
            _checked(mask, *map(round, frame if all(frame) else mask["size"][::-1]))
        else:
            _polygons(mask)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"its mask is neither polygons nor COCO's run lengths for this image: {error}") from error


def _polygons(mask: Any) -> list[list[float]]:
    polygons = [list(map(float, own)) for own in (mask if isinstance(mask[0], list) else [mask])]
    if not all(len(own) % 2 == 0 and math.isfinite(math.fsum(own)) for own in polygons):
        raise ValueError("a polygon must be finite numbers, in pairs of x and y")
    if not (polygons := [own for own in polygons if len(own) >= 6]):
        raise ValueError("no polygon has three points")
    return polygons


def _check_pixels(width: int, height: int) -> None:
    if not (min(width, height) > 0 and width * height <= MOST_PIXELS):
        raise ValueError(f"it is {width} x {height}, but must have from 1 to {MOST_PIXELS} pixels")


def _checked(mask: Rle, width: int, height: int) -> Rle:
    _check_pixels(width, height)
    if list(map(int, mask.get("size", (height, width)))) != [height, width]:
        raise ValueError(f"its size is {mask['size']}, not the image's [height, width], {[height, width]}")
    counts = mask["counts"] if isinstance(mask["counts"], str | bytes) else list(map(int, mask["counts"]))
    if isinstance(counts, list) and sum(counts) != width * height:
        raise ValueError(f"its runs add up to {sum(counts)} pixels, not {width * height}")
    return {"size": [height, width], "counts": hotcoco.mask.rle_to_string({"size": [height, width], "counts": counts})}
