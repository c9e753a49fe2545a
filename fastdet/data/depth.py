"""Bringing 16-bit and float images to 8 bits."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fastdet.contract.pixels import BIT_DEPTH, PERCENTILES, PixelRange

MAX_SAMPLED_VALUES = 2**18
MIN_GREY_LEVELS = 8  # with fewer, an image counts as flattened


def to_8_bits(pixels: NDArray[Any], pixel_range: PixelRange) -> NDArray[Any]:
    """Give [H, W, 3] uint8. What is beyond the range is clipped, and NaN is black."""
    if pixels.dtype != np.uint8:
        if pixel_range == BIT_DEPTH:
            pixels = _by_bit_depth(pixels)
        else:
            pixels = _stretched(pixels, *(own_range(pixels) if pixel_range == PERCENTILES else pixel_range))
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR) if pixels.ndim == 2 else pixels


def _stretched(pixels: NDArray[Any], low: float, high: float) -> NDArray[Any]:
    # float32 holds every 16-bit value, but would merge neighbouring 32-bit ones.
    values = pixels.astype(np.result_type(pixels.dtype, np.float32))
    with np.errstate(over="ignore", invalid="ignore"):  # "no data" may be the least float
        values -= low
        values /= (high - low) / 255 or 1
    np.fmin(np.fmax(values, 0, out=values), 255, out=values)  # unlike clip, these replace NaN
    return np.asarray(np.rint(values, out=values), np.uint8)


def _by_bit_depth(pixels: NDArray[Any]) -> NDArray[Any]:
    """The rule that weights of format version 1 were trained with, which must therefore never change."""
    highest = float((pixels := np.nan_to_num(pixels, posinf=0).clip(0)).max())
    tops = [1] * (pixels.dtype.kind == "f") + [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
    white = next((top for top in tops if highest <= top), highest)
    return np.asarray(cv2.convertScaleAbs(pixels, alpha=255 / white))


def own_range(pixels: NDArray[Any]) -> tuple[float, float]:
    """Give the 0.1th and 99.9th percentiles over all bands, drawn in where they lie far from the other values."""
    values = finite_sample(pixels)
    if not values.size:
        return 0.0, 0.0
    low, high = percentiles(values, 0.1)
    if low == high:  # a plain background, on which any objects are small
        others = pixels[(pixels != low) & np.isfinite(pixels)]
        darkest, brightest = percentiles(finite_sample(others), 1) if others.size else (low, high)
        return min(low, darkest), max(high, brightest)
    # Without the ends themselves, which a dead column, a glare or a border of "no data" may fill to any extent.
    between = values[(low < values) & (values < high)]
    return fenced((low, high), percentiles(between, 1)) if between.size else (low, high)


def fenced(extremes: tuple[float, float], bulk: tuple[float, float]) -> tuple[float, float]:
    """Leave the bulk at least half of the greys. What lies beyond it stays darker or brighter than all of it."""
    margin = (bulk[1] - bulk[0]) / 2
    return (max(extremes[0], bulk[0] - margin), min(extremes[1], bulk[1] + margin)) if margin > 0 else extremes


def finite_sample(pixels: NDArray[Any]) -> NDArray[Any]:
    values = pixels.ravel()
    if values.size > MAX_SAMPLED_VALUES:  # at random, since a stride could fall in step with the columns or bands
        values = values[np.random.default_rng(0).integers(values.size, size=MAX_SAMPLED_VALUES)]
    return np.asarray(values[np.isfinite(values)])


def percentiles(values: NDArray[Any], percent: float) -> tuple[float, float]:
    """Leave out that share at each end: of five values or more, at least one."""
    left_out = int(np.ceil(len(values) * percent / 100)) if len(values) >= 5 else 0
    ordered = np.partition(values, places := [left_out, len(values) - 1 - left_out])
    return float(ordered[places[0]]), float(ordered[places[1]])


def is_flattened(own: tuple[float, float], pixel_range: tuple[float, float]) -> bool:
    """Tell whether an image whose values span `own` loses its contrast in that range. A blank one has none to lose."""
    low, high = pixel_range
    levels = 255 * (min(own[1], high) - max(own[0], low)) / (high - low)
    return own[0] < own[1] and levels < MIN_GREY_LEVELS
