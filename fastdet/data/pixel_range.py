"""Choosing one range for a training set's 16-bit and float images, so that a value has the same grey in all of them."""

import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fastdet.contract.pixels import PERCENTILES, PixelRange
from fastdet.data.dataset import Dataset
from fastdet.data.depth import fenced, finite_sample, is_flattened, own_range, percentiles
from fastdet.data.images import may_be_deep, read_as_labelled
from fastdet.data.sources import prefetched

MAX_HEADERS, MAX_DECODED, MAX_BOXES = 1000, 64, 32  # the last is for each image
MAX_FLATTENED_SHARE = 0.2


class Choice(NamedTuple):
    pixel_range: PixelRange
    note: str | None  # for the user, if the set has such images


def choose_pixel_range(dataset: Dataset, inherited: PixelRange) -> Choice:
    """`inherited` is that of the weights that training starts from. If it is two values that fit, they are kept."""
    paths = dataset.image_paths()
    # An image without objects may hold nothing but noise, which says little about the range.
    labelled = np.unique(dataset.objects.image) if len(dataset.objects.image) else np.arange(len(paths))
    sample = np.random.default_rng(0).permutation(labelled)[:MAX_HEADERS].tolist()
    candidates = [index for index in sample if may_be_deep(Path(paths[index]))]
    readers = (functools.partial(_span, dataset, index, Path(paths[index])) for index in candidates[:MAX_DECODED])
    threads = min(torch.get_num_threads(), 4)
    found = list(prefetched(readers, threads, threads))
    if not (spans := [span for span in found if span and span[0] < span[1]]):
        return Choice(inherited if isinstance(inherited, tuple) else PERCENTILES, None)

    pixel_range, note = _choose(spans, inherited)
    if len(candidates) < len(sample) or None in found:
        note += "; the set also has 8-bit images, which are taken as they are"
    return Choice(pixel_range, note)


def _choose(spans: list[tuple[float, float]], inherited: PixelRange) -> tuple[PixelRange, str]:
    lows, highs = np.array(spans).T
    bulk = percentiles(lows, 5)[0], percentiles(highs, 5)[1]
    if isinstance(inherited, tuple) and _fits(bulk, inherited):
        chosen, origin = inherited, "as for the starting weights"
    else:
        chosen, origin = fenced((float(lows.min()), float(highs.max())), bulk), f"judging by {len(spans)} of them"
    flattened = sum(is_flattened(span, chosen) for span in spans)
    if flattened > MAX_FLATTENED_SHARE * len(spans):
        return PERCENTILES, (
            f"the 16-bit or float images share no range: {_text(chosen)} would flatten {flattened} of the "
            f"{len(spans)} sampled, so each goes by its own percentiles, and equal values will differ in grey"
        )
    note = f"in 16-bit and float images, {_text(chosen)} becomes black to white, {origin}"
    if isinstance(inherited, tuple) and chosen != inherited:
        note += f"; the starting weights' {_text(inherited)} does not fit them"
    if flattened:
        note += f"; that leaves {flattened} of the {len(spans)} sampled almost without contrast"
    return chosen, note


def _fits(bulk: tuple[float, float], pixel_range: tuple[float, float]) -> bool:
    """Whether the range clips at most a tenth of the values' span, and they take a quarter of its greys or more."""
    shared = min(bulk[1], pixel_range[1]) - max(bulk[0], pixel_range[0])
    return shared >= max(0.9 * (bulk[1] - bulk[0]), 0.25 * (pixel_range[1] - pixel_range[0]))


def _span(dataset: Dataset, index: int, path: Path) -> tuple[float, float] | None:
    """Give an image's own range, widened to hold its objects, however small they are; or None if it has 8 bits."""
    pixels = read_as_labelled(path, declared := dataset.sizes[index])
    if pixels.dtype == np.uint8:
        return None
    ends = list(own_range(pixels))
    scale = pixels.shape[1::-1] / declared if declared.all() else np.ones(2)
    for box in dataset.objects.boxes[dataset.objects.image == index][:MAX_BOXES]:
        left, top, width, height = (box * np.tile(scale, 2)).round().astype(int).tolist()
        if (values := finite_sample(pixels[top : top + height, left : left + width])).size:
            ends += percentiles(values, 10)
    return min(ends), max(ends)


def _text(pixel_range: tuple[float, float]) -> str:
    return f"{pixel_range[0]:g} to {pixel_range[1]:g}"
