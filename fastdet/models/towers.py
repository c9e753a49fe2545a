"""The head that all levels of a feature pyramid share."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fastdet.losses.pyramid import STRIDES
from fastdet.models.heads import PRIOR_LOGIT
from fastdet.models.precision import GroupNorm
from fastdet.models.pyramid import WIDTH
from fastdet.models.winograd import Conv3x3


def convolution(outputs: int = WIDTH, *, bias: float | None = 0) -> Conv3x3:
    conv = Conv3x3(WIDTH, outputs, bias=bias is not None)
    nn.init.normal_(conv.weight, std=0.01)
    if bias is not None:
        nn.init.constant_(conv.get_parameter("bias"), bias)
    return conv


def class_predictor(outputs: int) -> Conv3x3:
    return convolution(outputs, bias=PRIOR_LOGIT)


def tower(depth: int, *, norm: bool, bias: bool) -> nn.Sequential:
    def layer() -> nn.Sequential:
        conv = convolution(bias=0 if bias else None)
        if not norm:  # at the papers' 0.01, each layer would pass on a third of its signal, and learning start late
            nn.init.kaiming_normal_(conv.weight, nonlinearity="relu")
        return nn.Sequential(conv, GroupNorm(32, WIDTH) if norm else nn.Identity(), nn.ReLU(inplace=True))

    return nn.Sequential(*(layer() for _ in range(depth)))


def level_scales() -> nn.Parameter:
    return nn.Parameter(torch.ones(len(STRIDES)))


def as_rows(maps: Iterable[Tensor], columns: int) -> Tensor:  # each [B, anchors * columns, H, W] -> [B, A, columns]
    return torch.cat([part.permute(0, 2, 3, 1).reshape(part.shape[0], -1, columns) for part in maps], 1)


class TowerHead(nn.Module):
    """A tower for the class and one for the box. Gives the box and class rows, then any of quality.

    `quality` names the tower that predicts one; the regression then has a learned scale on each level.
    """

    def __init__(
        self,
        classes: int,
        anchors: int = 1,
        *,
        norm: bool = False,
        bias: bool = True,
        quality: str | None = None,
        first_regression: float = 0,
    ) -> None:
        super().__init__()
        self.classes, self.quality_tower = classes, quality
        self.cls_tower, self.reg_tower = (tower(4, norm=norm, bias=bias) for _ in range(2))
        self.cls, self.reg = class_predictor(anchors * classes), convolution(anchors * 4, bias=first_regression)
        if quality:
            self.quality, self.scales = convolution(1), level_scales()

    def forward(self, features: list[Tensor]) -> tuple[Tensor, ...]:
        return self.predict([self.cls_tower(x) for x in features], [self.reg_tower(x) for x in features])

    def predict(self, for_cls: list[Tensor], for_reg: list[Tensor]) -> tuple[Tensor, ...]:
        cls, regs = as_rows(map(self.cls, for_cls), self.classes), map(self.reg, for_reg)
        if not self.quality_tower:
            return as_rows(regs, 4), cls
        quality = as_rows(map(self.quality, for_cls if self.quality_tower == "cls" else for_reg), 1)
        return as_rows((reg.float() * scale for reg, scale in zip(regs, self.scales, strict=True)), 4), cls, quality
