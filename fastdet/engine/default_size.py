"""The size and shape of a run's input, chosen from its data. docs/training.md states the rule."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastdet.data.dataset import Dataset
from fastdet.data.object_sizes import TINY, ObjectSizes
from fastdet.engine.limits import SIDES
from fastdet.engine.recipe import PUBLISHED
from fastdet.models.catalogue import Entry
from fastdet.models.detector import STRIDE, Detector

Size = tuple[int, int]  # height, width

MOST_TINY_SHARE = 0.2  # COCO at 416 px has 0.08
SMALL, MOST_SMALL_SHARE = 12, 0.15  # what a larger size aims at: as COCO at 416 px
MOST_COST = 4  # in pixels, over the model's usual size
MOST_PIXELS = 1280 * 1280


class ChosenSize(NamedTuple):
    sides: Size
    reason: str  # one clause, to follow the size


def choose_size(objects: ObjectSizes, usual: Size, model_side: int) -> ChosenSize:
    """`usual` is the starting weights' size, or else the model's. The bound goes by the model's alone."""
    if not len(objects.sizes):
        return ChosenSize(usual, "as usual")
    tiny = objects.share_under(TINY, usual)
    if _shrunk_under(objects, TINY, usual) <= MOST_TINY_SHARE:
        no_help = ", and a larger size would add little detail" * (tiny > MOST_TINY_SHARE)
        return ChosenSize(usual, f"as usual, at which {tiny:.0%} of the objects are under {TINY} px{no_help}")

    most_pixels = max(min(MOST_COST * model_side**2, MOST_PIXELS), math.prod(usual))
    chosen, usual_scale = usual, np.median(objects.scales(usual))
    for size in _sizes_of_their_shape(objects, most_pixels):
        if np.median(objects.scales(size)) > usual_scale:
            chosen = size
            if _shrunk_under(objects, SMALL, size) <= MOST_SMALL_SHARE:
                break
    left = f"{objects.share_under(TINY, chosen):.0%}"
    if chosen == usual:
        reason = f"as usual, though {left} of the objects are under {TINY} px"
    else:
        reason = (
            f"since {tiny:.0%} of the objects are under {TINY} px at the usual {usual[0]} by {usual[1]}, and {left} at "
            f"this size, which has {math.prod(chosen) / math.prod(usual):.1f} times the pixels"
        )
    is_bounded = _shrunk_under(objects, TINY, chosen) > MOST_TINY_SHARE
    return ChosenSize(chosen, reason + "; no default costs more, but a larger --size would find more" * is_bounded)


def size_defaults(training: Dataset, entry: Entry, start: Detector | None) -> tuple[dict[str, Any], str]:
    """Give the recipe's defaults for a run without a given size, and the reason for that size."""
    usual = start.description.preprocessing.size if start else (entry.size, entry.size)
    sides, reason = choose_size(ObjectSizes.sampled(training), usual, entry.size)
    part = part_at(sides, entry.recipe.get("part", PUBLISHED["part"]), entry.size)
    return {"size": sides[0] if sides[0] == sides[1] else sides, "part": part}, reason


def part_at(size: Size, part: int, model_side: int) -> int:
    """Halve the images that go through at a time for each doubling of the pixels, so that they take the same memory."""
    usual_pixels = max(model_side, 640) ** 2  # the smaller YOLOXes have the part of YOLOX-s
    return max(part >> max(round(math.log2(math.prod(size) / usual_pixels)), 0), 1)


def _shrunk_under(objects: ObjectSizes, pixels: int, size: Size) -> float:
    """The share that is so small in an image which was scaled down. Past its own size an image gains no detail."""
    scales = objects.scales(size)
    return float(((objects.sizes * scales < pixels) & (scales < 1)).mean())


def _sizes_of_their_shape(objects: ObjectSizes, most_pixels: int) -> Iterator[Size]:
    """From small to large. With many images both upright and on their side, they are square."""
    shapes = objects.frames[:, ::-1] / objects.frames.max(1, keepdims=True)
    shape = np.quantile(shapes, 0.8, axis=0, method="higher")
    for cells in range(1, SIDES[-1] // STRIDE + 1):
        height, width = (math.ceil(cells * share - 1e-9) * STRIDE for share in shape)
        if height * width <= most_pixels:
            yield height, width
