"""A detection's mask."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdet.data.masks import Rle, as_rle


class Mask(NamedTuple):
    """It stays as small as the model gave it. Each method scales it bilinearly onto the image's pixels."""

    probabilities: NDArray[np.float32]  # [28, 28], across the box
    box: tuple[float, ...]  # xyxy, in the image's pixels
    width: int  # of the image
    height: int

    def crop(self) -> tuple[NDArray[np.bool_], int, int]:
        """Give the pixels around the box, and their left and top in the image."""
        (across, left), (down, top) = (self._weights(axis) for axis in (0, 1))
        return down @ self.probabilities @ across.T >= 0.5, left, top

    def array(self) -> NDArray[np.bool_]:  # [height, width]
        (pixels, left, top), whole = self.crop(), np.zeros((self.height, self.width), bool)
        whole[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        return whole

    def rle(self) -> Rle:
        """Give COCO's run lengths, without ever making the whole image."""
        pixels, left, top = self.crop()
        columns, rows = np.diff(pixels.T, prepend=False, append=False).nonzero()
        # A run that ends one column and one that starts the next are the same.
        changes, repeats = np.unique((columns + left) * self.height + rows + top, return_counts=True)
        changes = changes[(repeats == 1) & (changes < self.width * self.height)]
        runs = np.diff(changes, prepend=0, append=self.width * self.height)
        return as_rle({"counts": runs.tolist()}, (self.width, self.height))

    def resized(self, width: int, height: int) -> "Mask":
        """Give it for a larger or smaller copy of the image."""
        box = np.multiply(self.box, (width / self.width, height / self.height) * 2)
        return Mask(self.probabilities, tuple(box.tolist()), width, height)

    def _weights(self, axis: int) -> tuple[NDArray[np.float32], int]:
        (low, high), cells = self.box[axis::2], self.probabilities.shape[1 - axis]
        first, end = np.clip([np.floor(low), np.ceil(high)], 0, self[2 + axis]).astype(int).tolist()
        places = (np.arange(first, end) + 0.5 - low) / max(high - low, 1e-6) * cells - 0.5
        return (1 - abs(places[:, None] - np.arange(cells))).clip(0).astype(np.float32), first
