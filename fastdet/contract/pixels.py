"""Which values of a 16-bit or float image become black and white. An 8-bit image is always taken as it is."""

from typing import Final, Literal

PERCENTILES: Final = "percentiles"  # each image's own
BIT_DEPTH: Final = "bit_depth"  # 0, and the top of the least bit depth that holds the image's brightest pixel

PixelRange = tuple[float, float] | Literal["percentiles", "bit_depth"]
