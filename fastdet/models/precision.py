"""Layers that keep a map in half precision, where CUDA's autocast would widen it to float32."""

import contextlib

import torch
from torch import Tensor, nn
from torch.nn.functional import group_norm, interpolate


def _without_widening(x: Tensor) -> contextlib.AbstractContextManager[object]:
    is_autocast = x.is_cuda and torch.is_autocast_enabled("cuda")
    return torch.autocast("cuda", enabled=False) if is_autocast else contextlib.nullcontext()


def upsampled(x: Tensor) -> Tensor:
    """Twice the size, by the nearest pixel."""
    with _without_widening(x):
        return interpolate(x, scale_factor=2.0)


def resized(x: Tensor, size: torch.Size) -> Tensor:
    """Bilinear, corner onto corner."""
    if x.shape[2:] == size:
        return x
    # CUDA adds up an enlargement's gradient atomically, in the map's dtype: too many terms for half precision.
    needs_float32 = x.requires_grad and x.shape[2] < size[0]
    with contextlib.nullcontext() if needs_float32 else _without_widening(x):
        return interpolate(x, size, mode="bilinear", align_corners=True).to(x.dtype)


class GroupNorm(nn.GroupNorm):
    """The kernels sum in float32 whatever the map's dtype."""

    def forward(self, x: Tensor) -> Tensor:
        dtype = x.dtype if x.is_cuda else self.weight.dtype  # the CPU takes float32 weights with any map
        with _without_widening(x):
            return group_norm(x, self.num_groups, self.weight.to(dtype), self.bias.to(dtype), self.eps)
