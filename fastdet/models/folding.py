"""A detector rebuilt for inference alone."""

import copy
import itertools

import torch
from torch import Tensor, nn

from fastdet.models.blocks import ConvBlock, Focus
from fastdet.models.detector import Detector


def for_inference(detector: Detector, device: torch.device | str = "cpu", *, portable: bool = False) -> Detector:
    """Give a faster copy that cannot train: batch norm and Focus folded in, and channels last.

    On the CPU its activations are fused too, unless it is to be `portable`, for export.
    """
    folded = copy.deepcopy(detector).float().eval().requires_grad_(False)
    for module in list(folded.modules()):
        # In every model here, these pairs are declared in the order in which they run.
        for (name, first), (next_name, second) in itertools.pairwise(list(module.named_children())):
            if isinstance(first, nn.Conv2d) and isinstance(second, nn.BatchNorm2d):
                setattr(module, name, nn.utils.fuse_conv_bn_eval(first, second))
                setattr(module, next_name, nn.Identity())
            elif isinstance(first, Focus) and isinstance(second, ConvBlock):
                second.conv = _on_pixels(second.conv)
                setattr(module, name, nn.Identity())
    folded.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if not portable and torch.device(device).type == "cpu" and torch.backends.mkldnn.is_available():
        for module in list(folded.modules()):
            for name, child in module.named_children():
                if isinstance(child, ConvBlock):
                    setattr(module, name, _FusedBlock(child))
    return folded


def _on_pixels(conv: nn.Conv2d) -> nn.Conv2d:
    """Focus and a 3 x 3 convolution are one of 6 x 6, which spares a slow copy of the image."""
    wide = copy.deepcopy(conv)
    wide.in_channels, wide.kernel_size, wide.stride, wide.padding = 3, (6, 6), (2, 2), (2, 2)
    weight = conv.weight.unflatten(1, (2, 2, 3)).permute(0, 3, 4, 2, 5, 1)  # from [O, column, row, colour, y, x]
    wide.weight = nn.Parameter(weight.reshape(-1, 3, 6, 6), requires_grad=False)
    return wide


class _FusedBlock(nn.Module):
    """One oneDNN call, as torch.compile would make it, on weights that are packed once."""

    def __init__(self, block: ConvBlock) -> None:
        super().__init__()
        conv, activation = block.conv, block.activation
        self.conv, self.geometry = conv, (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.activation = (
            ("leaky_relu", [activation.negative_slope]) if isinstance(activation, nn.LeakyReLU) else ("swish", [])
        )
        self.packed: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is None:  # the best layout depends on the input's size
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.conv.weight, *self.geometry, x.shape)
        y: Tensor = torch.ops.mkldnn._convolution_pointwise.default(
            x, self.packed, self.conv.bias, *self.geometry, *self.activation, ""
        )
        return y
