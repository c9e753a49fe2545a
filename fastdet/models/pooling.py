"""RoIAlign over a feature pyramid."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.losses.deltas import clipped
from fastdet.losses.sampling import Rois

FINEST_SCALE = 56  # a RoI moves up a level at twice this side, and at each doubling


class Pooler:
    """The levels lie one above the other in a single map, so one call serves them all, and none counts its RoIs.

    Each has a border of its own edge, which is what RoIAlign would have read there.
    """

    def __init__(self, levels: Sequence[Tensor], stride: int) -> None:
        """`stride` is that of the first level, and the others halve exactly."""
        self.stride, self.levels, (self.height, width) = stride, len(levels), levels[0].shape[2:]
        self.size = self.height * stride, width * stride
        bordered = (pad(level, (1, 1, 1, 1), "replicate") for level in levels)
        stacked = torch.cat([pad(level, (0, width + 2 - level.shape[3])) for level in bordered], 2)
        self.map = stacked.to(torch.promote_types(stacked.dtype, torch.float32)).contiguous()

    def __call__(self, rois: Rois, side: int) -> Tensor:  # [R, C, side, side]
        from torchvision.ops import roi_align  # it takes seconds, and most models do without

        scale = (rois.boxes[:, 2:] - rois.boxes[:, :2]).prod(1, keepdim=True).clamp(min=0).sqrt()
        level = (scale / FINEST_SCALE + 1e-6).log2().floor().clamp(0, self.levels - 1)
        shrink = 0.5**level
        boxes = (clipped(rois.boxes, self.size) * (shrink / self.stride)).to(self.map.dtype) + 1
        boxes[:, 1::2] += 2 * self.height * (1 - shrink) + 2 * level  # the rows above
        pooled: Tensor = roi_align(self.map, torch.cat([rois.images[:, None], boxes], 1), side, aligned=True)
        return pooled
