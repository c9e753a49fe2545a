"""Tiles of a large image, and the merging of what is found in them.

Tiles of one size would cut every object that is larger than their overlap. So the size doubles until one tile
holds the image, which costs a third more, and each object is whole, and large enough to see, in some tile.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor


class Window(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


def windows(width: int, height: int, tile: int | None, overlap: float) -> Iterator[Window]:
    while tile and tile < max(width, height):
        lefts, tops = (_starts(side, tile, overlap) for side in (width, height))
        yield from (
            Window(left, top, min(left + tile, width), min(top + tile, height)) for top in tops for left in lefts
        )
        tile *= 2
    yield Window(0, 0, width, height)


def _starts(side: int, tile: int, overlap: float) -> list[int]:
    spare = max(side - tile, 0)
    return [round(start) for start in np.linspace(0, spare, math.ceil(spare / (tile * (1 - overlap))) + 1)]


def is_whole(boxes: Tensor, window: Window, width: int, height: int) -> Tensor:
    """Mark the boxes that keep clear of the window's edges, other than the image's own."""
    margin = 0.02 * max(window.right - window.left, window.bottom - window.top)
    low = [edge + margin if edge > 0 else -math.inf for edge in window[:2]]
    high = [edge - margin if edge < side else math.inf for edge, side in zip(window[2:], (width, height), strict=True)]
    return ((boxes[:, :2] > boxes.new_tensor(low)) & (boxes[:, 2:] < boxes.new_tensor(high))).all(1)
