"""The layers that the two-stage detectors share."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from fastdet.losses.rpn import ANCHORS_A_CELL
from fastdet.models.products import Linear
from fastdet.models.pyramid import WIDTH
from fastdet.models.towers import as_rows, convolution
from fastdet.models.winograd import Conv1x1, Conv3x3

BOX_SIDE, MASK_SIDE = 7, 14  # to which a RoI is pooled
HIDDEN = 1024

Layer = TypeVar("Layer", bound=nn.Conv2d | nn.ConvTranspose2d | nn.Linear)


def initialised(layer: Layer, std: float | None = None, bias: float = 0) -> Layer:
    """By default with He's weights."""
    if std is None:
        nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    else:
        nn.init.normal_(layer.weight, std=std)
    nn.init.constant_(layer.get_parameter("bias"), bias)
    return layer


def activated(conv: nn.Conv2d) -> nn.Sequential:
    return nn.Sequential(initialised(conv), nn.ReLU(inplace=True))


def four_convolutions() -> nn.Sequential:
    return nn.Sequential(*(activated(Conv3x3(WIDTH, WIDTH)) for _ in range(4)))


class ProposalHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = convolution()
        self.cls, self.reg = (initialised(nn.Conv2d(WIDTH, ANCHORS_A_CELL * count, 1), 0.01) for count in (1, 4))

    def forward(self, levels: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:  # [B, A, 4], [B, A]
        hidden = [self.conv(level).relu_() for level in levels]
        return as_rows(map(self.reg, hidden), 4), as_rows(map(self.cls, hidden), 1)[..., 0]


class BoxHead(nn.Module):
    """Gives logits, with the background's last, and `boxes` sets of deltas as [R, 4, boxes]."""

    def __init__(self, classes: int, boxes: int) -> None:
        super().__init__()
        self.fcs = nn.ModuleList(
            initialised(Linear(inputs, HIDDEN), (2 / (inputs + HIDDEN)) ** 0.5)
            for inputs in (WIDTH * BOX_SIDE**2, HIDDEN)
        )
        self.cls = initialised(nn.Linear(HIDDEN, classes + 1), 0.01)
        self.reg = initialised(nn.Linear(HIDDEN, 4 * boxes), 0.001) if boxes else None

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor | None]:
        x = pooled.flatten(1)
        for layer in self.fcs:
            x = layer(x).relu_()
        return self.cls(x).float(), self.reg(x).float().unflatten(1, (4, -1)) if self.reg else None


class MaskHead(nn.Module):
    """With `inherits`, it also takes the features of the stage before."""

    def __init__(self, classes: int, inherits: bool) -> None:
        super().__init__()
        self.inherit = activated(Conv1x1(WIDTH, WIDTH)) if inherits else None
        self.convs, self.upsample = four_convolutions(), initialised(nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2))
        self.cls = initialised(nn.Linear(WIDTH, classes), 0.001)

    def forward(self, pooled: Tensor, earlier: Tensor | None = None) -> Tensor:
        x = pooled.contiguous(memory_format=torch.channels_last)
        features: Tensor = self.convs(x + self.inherit(earlier) if self.inherit else x)
        return features

    def logits(self, features: Tensor, labels: Tensor) -> Tensor:  # [R, 28, 28]
        """Of each RoI's own class alone."""
        weight, bias = (tensor.index_select(0, labels) for tensor in (self.cls.weight, self.cls.bias))
        return torch.einsum("rchw,rc->rhw", self.upsample(features).relu_(), weight).float() + bias[:, None, None]
