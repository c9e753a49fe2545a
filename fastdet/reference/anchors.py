"""The anchor grid needs no kernel, so this is also the public function."""

from collections.abc import Sequence

import torch
from torch import Tensor


def anchor_grid(
    size: Sequence[int],  # the image's height and width
    strides: Sequence[int] = (8, 16, 32),
    offset: float = 0.5,
    device: torch.device | str | None = None,
) -> Tensor:  # [A, 3] float32
    """List the x, y and stride of each cell of a feature pyramid, level by level and row by row.

    A level has `size / stride` cells a side, rounded up, and a point lies `offset` cells into its own.
    """
    if not isinstance(size, Sequence) or len(size) != 2 or size[0] < 0 or size[1] < 0:
        raise ValueError(f"size is {size} but must be (height, width), such as images.shape[-2:]")
    if isinstance(strides, int) or len(strides) == 0 or any(isinstance(s, Sequence) or not s > 0 for s in strides):
        raise ValueError(f"strides is {strides} but must hold one number above 0 for each level, such as (8, 16, 32)")
    levels = []
    for stride in strides:
        y, x = (
            (torch.arange(-(-side // stride), dtype=torch.float32, device=device) + offset) * stride for side in size
        )
        y, x = torch.meshgrid(y, x, indexing="ij")
        levels.append(torch.stack([x, y, torch.full_like(x, stride)], dim=-1).flatten(0, 1))
    return torch.cat(levels)
