"""RoIAlign over a feature pyramid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.backends import launch_on_cpu
from fastdet.losses.deltas import clipped
from fastdet.losses.sampling import Rois
from fastdet.models.products import is_plain_float32

FINEST_SCALE = 56  # a RoI moves up a level at twice this side, and at each doubling


class Pooler:
    """The levels lie one above the other in a single map, so one call serves them all, and none counts its RoIs.

    Each has a border of its own edge, which is what RoIAlign would have read there.
    """

    def __init__(self, levels: Sequence[Tensor], stride: int) -> None:
        """`stride` is that of the first level, and the others halve exactly."""
        self.stride, self.levels, (self.height, width) = stride, len(levels), levels[0].shape[2:]
        self.dtype = levels[0].dtype
        self.size = self.height * stride, width * stride
        bordered = (pad(level, (1, 1, 1, 1), "replicate") for level in levels)
        stacked = torch.cat([pad(level, (0, width + 2 - level.shape[3])) for level in bordered], 2)
        # roi_align takes boxes in the map's dtype, and half precision cannot place them.
        layout = torch.preserve_format if stacked.is_cpu else torch.contiguous_format  # a GPU needs only `planar`
        self.map = stacked.to(torch.promote_types(stacked.dtype, torch.float32), memory_format=layout)
        self.planar = self.map.contiguous()  # torchvision would make this copy at each call

    def __call__(self, rois: Rois, side: int) -> Tensor:  # [R, C, side, side]
        scale = (rois.boxes[:, 2:] - rois.boxes[:, :2]).prod(1, keepdim=True).clamp(min=0).sqrt()
        level = (scale / FINEST_SCALE + 1e-6).log2().floor().clamp(0, self.levels - 1)
        shrink = 0.5**level
        boxes = (clipped(rois.boxes, self.size) * (shrink / self.stride)).to(self.map.dtype) + 1
        boxes[:, 1::2] += 2 * self.height * (1 - shrink) + 2 * level  # the rows above
        regions = torch.cat([rois.images[:, None], boxes], 1)
        with torch.autocast("cpu", enabled=False):
            is_fast = is_plain_float32(self.map)
        pooled: Tensor = (
            _WithFastGradient.apply(self.map, self.planar.detach(), regions, side)
            if is_fast
            else _roi_align(self.planar, regions, side)
        )
        return pooled.to(self.dtype)


def _roi_align(planar: Tensor, regions: Tensor, side: int) -> Tensor:
    from torchvision.ops import roi_align  # it takes seconds, and most models do without

    pooled: Tensor = roi_align(planar, regions, side, aligned=True)
    return pooled


class _WithFastGradient(torch.autograd.Function):
    """On the CPU, torchvision's gradient works out each sample's weights again for every channel."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, planar: Tensor, regions: Tensor, side: int) -> Tensor:
        ctx.save_for_backward(regions)
        ctx.shape = features.shape
        return _roi_align(planar, regions, side)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (regions,), (images, channels, height, width) = ctx.saved_tensors, ctx.shape
        rows, gradient = upstream.permute(0, 2, 3, 1).contiguous(), upstream.new_zeros(images, height, width, channels)
        launch_on_cpu("roi_align_backward", rows, regions, *rows.shape[:2], gradient, height, width, channels)
        return gradient.permute(0, 3, 1, 2), None, None, None
