"""A detector, or a part of one, rebuilt for inference alone."""

import copy
import itertools
from typing import TypeVar

import torch
from torch import Tensor, nn

from fastdet.models.blocks import ConvBlock, Focus
from fastdet.models.winograd import gains, tiled_convolution, tiled_kernels

Module = TypeVar("Module", bound=nn.Module)


def for_inference(
    detector: Module, device: torch.device | str = "cpu", *, portable: bool = False, dtype: torch.dtype = torch.float32
) -> Module:
    """Give a faster copy that cannot train: batch norm folded in, and channels last.

    On the CPU its activations are fused too, unless it is to be `portable`, for export. With a half `dtype`, call it
    under autocast to that dtype: the weights that autocast would convert at each call are converted once.
    """
    folded = copy.deepcopy(detector).float().eval().requires_grad_(False)
    for module in list(folded.modules()):
        # In every model here, a batch norm that is declared after a convolution takes its output.
        for (name, first), (next_name, second) in itertools.pairwise(list(module.named_children())):
            if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                setattr(module, name, nn.utils.fuse_conv_bn_eval(_plain(first), second))
                setattr(module, next_name, nn.Identity())
    folded.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if dtype != torch.float32:
        for module in folded.modules():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
                module.to(dtype)
    elif not portable and torch.device(device).type == "cpu" and torch.backends.mkldnn.is_available():
        for module in list(folded.modules()):
            for name, child in module.named_children():
                if isinstance(child, ConvBlock):
                    setattr(module, name, _FusedBlock(child))
    return folded


def _plain(conv: nn.Conv2d) -> nn.Conv2d:
    if not isinstance(conv, Focus):
        return conv
    plain = nn.Conv2d(3, conv.out_channels, 6, 2, 2, bias=False, device="meta").eval()
    plain.weight = nn.Parameter(conv.weight_on_pixels(), requires_grad=False)
    return plain


class _FusedBlock(nn.Module):
    """One oneDNN call, as torch.compile would make it, or else Winograd's, on weights that are packed once."""

    def __init__(self, block: ConvBlock) -> None:
        super().__init__()
        conv, activation = block.conv, block.activation
        self.conv, self.geometry = conv, (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.activation = (
            ("leaky_relu", [activation.negative_slope]) if isinstance(activation, nn.LeakyReLU) else ("swish", [])
        )
        self.activate = activation
        self.packed: Tensor | None = None
        self.tiled: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if gains(x, self.conv.weight, self.conv.stride):
            if self.tiled is None:
                self.tiled = tiled_kernels(self.conv.weight)
            activated: Tensor = self.activate(tiled_convolution(x, self.tiled, self.conv.bias))
            return activated
        if self.packed is None:  # the best layout depends on the input's size
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.conv.weight, *self.geometry, x.shape)
        y: Tensor = torch.ops.mkldnn._convolution_pointwise.default(
            x, self.packed, self.conv.bias, *self.geometry, *self.activation, ""
        )
        return y
