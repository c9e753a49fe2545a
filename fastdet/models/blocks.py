"""Layers that backbones, necks and heads share."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, max_pool2d, silu

from fastdet.contract.common import check_choice
from fastdet.models.winograd import Conv1x1, Conv3x3


class Silu(nn.Module):
    """In place, unless it needs a gradient: autograd would then copy the input first."""

    def forward(self, x: Tensor) -> Tensor:
        return silu(x, inplace=not x.requires_grad)


# Under YOLOX's names for them.
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "silu": Silu,
    "relu": partial(nn.ReLU, inplace=True),
    "lrelu": partial(nn.LeakyReLU, 0.1, inplace=True),
}


class ConvBlock(nn.Module):
    """A convolution, batch norm, and an activation."""

    def __init__(self, conv: nn.Conv2d, activation: str) -> None:
        super().__init__()
        check_choice("activation", activation, ACTIVATIONS)
        self.conv = conv
        self.norm = nn.BatchNorm2d(conv.out_channels, eps=1e-3, momentum=0.03)
        self.activation = ACTIVATIONS[activation]()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.activation(self.norm(self.conv(x)))
        return y


def check_activations(described: nn.Module, actual: nn.Module) -> None:
    """Activations have no tensors, so rebuilding a model from its description would lose one that was swapped."""
    x, modules = torch.linspace(-8, 8, 33, device="cpu"), dict(actual.named_modules(remove_duplicate=False))
    for name, block in described.named_modules():
        if not isinstance(block, ConvBlock) or (own := modules.get(f"{name}.activation")) is None:
            continue
        if not torch.allclose(own.forward(x.clone()), block.activation(x.clone()), atol=1e-6):
            raise ValueError(
                f"{name} has {own}, but would be rebuilt with {block.activation}; "
                f"in place of swapping it, give `build` a YOLOX's activation: {', '.join(ACTIVATIONS)}"
            )


class Style(NamedTuple):
    """Makes a model's convolutions."""

    depthwise: bool = False
    activation: str = "silu"

    def pointwise(self, inputs: int, outputs: int) -> ConvBlock:
        return ConvBlock(Conv1x1(inputs, outputs, bias=False), self.activation)

    def spatial(self, inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        if self.depthwise:
            return nn.Sequential(
                ConvBlock(nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs, bias=False), self.activation),
                self.pointwise(inputs, outputs),
            )
        return ConvBlock(Conv3x3(inputs, outputs, stride, bias=False), self.activation)


class Bottleneck(nn.Module):
    def __init__(self, channels: int, hidden: int, style: Style, *, residual: bool) -> None:
        super().__init__()
        self.reduce, self.expand = style.pointwise(channels, hidden), style.spatial(hidden, channels)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.expand(self.reduce(x))
        return y + x if self.residual else y


class CrossStage(nn.Module):
    """Half the channels go through the bottlenecks, and half around them."""

    def __init__(self, inputs: int, outputs: int, depth: int, style: Style, *, residual: bool) -> None:
        super().__init__()
        half = outputs // 2
        self.enter, self.bypass = style.pointwise(inputs, half), style.pointwise(inputs, half)
        self.blocks = nn.Sequential(*(Bottleneck(half, half, style, residual=residual) for _ in range(depth)))
        self.join = style.pointwise(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.join(torch.cat([self.blocks(self.enter(x)), self.bypass(x)], 1))
        return y


class PyramidPool(nn.Module):
    """SPP, computed as SPPF: three pools of 5 in a row are those of 5, 9 and 13."""

    def __init__(self, inputs: int, outputs: int, style: Style) -> None:
        super().__init__()
        self.reduce, self.join = style.pointwise(inputs, inputs // 2), style.pointwise(inputs // 2 * 4, outputs)

    def forward(self, x: Tensor) -> Tensor:
        scales = [self.reduce(x)]
        for _ in range(3):
            scales.append(max_pool2d(scales[-1], 5, stride=1, padding=2))
        y: Tensor = self.join(torch.cat(scales, 1))
        return y


def imagenet_statistics() -> dict[str, Tensor]:  # each [3, 1, 1], of RGB from 0 to 255
    statistics = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    return {name: 255 * torch.tensor(values).view(3, 1, 1) for name, values in statistics.items()}


def add_imagenet_statistics(backbone: nn.Module) -> None:
    for name, tensor in imagenet_statistics().items():
        backbone.register_buffer(name, tensor)


class Focus(nn.Conv2d):
    """A 3 x 3 convolution over each 2 x 2 pixels as channels. It runs as one of 6 x 6, which spares a slow copy."""

    def __init__(self, outputs: int) -> None:
        super().__init__(12, outputs, 3, bias=False)

    def weight_on_pixels(self) -> Tensor:
        weight: Tensor = self.weight.unflatten(1, (2, 2, 3))  # [O, column, row, colour, y, x]
        return weight.permute(0, 3, 4, 2, 5, 1).reshape(-1, 3, 6, 6)

    def forward(self, images: Tensor) -> Tensor:
        return conv2d(images, self.weight_on_pixels(), stride=2, padding=2)
