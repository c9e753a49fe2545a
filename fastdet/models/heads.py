"""Heads: from feature maps to a row of predictions for each anchor."""

import math

import torch
from torch import Tensor, nn

from fastdet.models.blocks import Style

PRIOR_LOGIT = math.log(0.01 / 0.99)  # every score starts here, or the background's loss would swamp the first steps


class _Level(nn.Module):
    def __init__(
        self, stem: nn.Module, width: int, classes: int, style: Style, objectness_with_classes: bool, selects: bool
    ) -> None:
        super().__init__()
        self.stem, self.objectness_with_classes = stem, objectness_with_classes
        self.cls_tower, self.reg_tower = (
            nn.Sequential(style.spatial(width, width), style.spatial(width, width)) for _ in range(2)
        )
        self.reg, self.cls, self.obj = (nn.Conv2d(width, outputs, 1) for outputs in (4, classes, 1))
        for predictor in self.cls, self.obj:
            nn.init.constant_(predictor.get_parameter("bias"), PRIOR_LOGIT)
        self.selector = None
        if selects:
            self.selector = nn.Sequential(
                style.spatial(width, width), style.spatial(width, width), nn.Conv2d(width, 1, 1)
            )

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.stem(x)
        for_cls, for_reg = self.cls_tower(x), self.reg_tower(x)
        maps = [self.reg(for_reg), self.cls(for_cls), self.obj(for_cls if self.objectness_with_classes else for_reg)]
        if self.selector is not None:
            maps.append(self.selector(for_reg.detach()))  # what singles out one anchor would harm the dense predictions
        return [part.flatten(2).mT for part in maps]


class DecoupledHead(nn.Module):
    """One branch for the class and one for the box, on each level. Gives the box, class and objectness rows.

    One that `selects` also gives a row of logits that pick one anchor for each object.
    """

    def __init__(
        self,
        channels: list[int],
        width: int,
        classes: int,
        style: Style,
        *,
        stems: bool,
        objectness_with_classes: bool,
        selects: bool = False,
    ) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            _Level(
                style.pointwise(inputs, width) if stems else nn.Identity(),
                width,
                classes,
                style,
                objectness_with_classes,
                selects,
            )
            for inputs in channels
        )

    def forward(self, features: list[Tensor]) -> tuple[Tensor, ...]:
        levels = [level(x) for level, x in zip(self.levels, features, strict=True)]
        return tuple(torch.cat(parts, 1) for parts in zip(*levels, strict=True))
