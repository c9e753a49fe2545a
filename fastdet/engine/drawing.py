"""Drawing boxes, their captions and masks on an image."""

import colorsys
import functools
from collections.abc import Iterable, Sequence

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from fastdet.data.found_mask import Mask
from fastdet.data.images import Pixels
from fastdet.engine.lettering import font_for


def colour_of(label: int) -> list[float]:
    return [255 * part for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.6, 1)]  # neighbours get distant hues


def draw(
    pixels: Pixels, boxes: torch.Tensor, labels: Iterable[int], texts: Iterable[str], masks: Sequence[Mask] = ()
) -> Pixels:
    """Class names in the texts should come from `legible_names`."""
    picture = pixels.copy()
    for index in reversed(range(len(masks))):  # each in its own colour, so that neighbours of one class stay apart
        covered, left, top = masks[index].crop()
        region = picture[top : top + covered.shape[0], left : left + covered.shape[1]]
        region[covered] = (region[covered] + colour_of(index)) / 2
    line = min(max(round(max(picture.shape[:2]) / 500), 1), 4)
    found = zip(boxes.round().int().tolist(), map(colour_of, labels), texts, strict=True)
    for (left, top, right, bottom), colour, text in reversed(list(found)):  # the first on top
        cv2.rectangle(picture, (left, top), (right, bottom), colour, line)
        caption = _caption(text, tuple(colour), line)
        height, width = caption.shape[:2]
        if masks and width > 2 * (right - left):
            continue  # it would hide the neighbours' masks
        x, y = max(min(left, picture.shape[1] - width), 0), max(top - height, 0)
        region = picture[y : y + height, x : x + width]
        region[:] = caption[: region.shape[0], : region.shape[1]]
    return picture


@functools.lru_cache(maxsize=1024)
def _caption(text: str, colour: tuple[float, ...], line: int) -> NDArray[np.uint8]:
    """Black on the colour. OpenCV's own font is sure of ASCII alone."""
    if not text.isascii() and (file := font_for(text)):
        font = _font(file, 10 + 4 * line)
        left, top, right, bottom = map(int, font.getbbox(text))
        image = Image.new("RGB", (right - left + 2, bottom - top + 4), tuple(map(round, colour)))
        ImageDraw.Draw(image).text((1 - left, 2 - top), text, "black", font)
        return np.asarray(image)
    face, scale = cv2.FONT_HERSHEY_SIMPLEX, 0.25 + 0.15 * line
    (width, height), below = cv2.getTextSize(text, face, scale, 1)
    caption = np.full((height + below + 1, width + 1, 3), np.round(colour), np.uint8)
    cv2.putText(caption, text, (0, height), face, scale, (0, 0, 0), 1, cv2.LINE_AA)
    return caption


_font = functools.cache(ImageFont.truetype)
