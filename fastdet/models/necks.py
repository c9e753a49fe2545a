"""Necks: from a backbone's feature maps to a head's, finest first. `channels` counts theirs."""

import torch
from torch import Tensor, nn

from fastdet.models.blocks import CrossStage, PyramidPool, Style
from fastdet.models.precision import upsampled
from fastdet.models.winograd import Conv1x1, Conv3x3


def _onto(coarse: Tensor, fine: Tensor) -> Tensor:
    return torch.cat([upsampled(coarse), fine], 1)


class PathAggregation(nn.Module):
    """PAFPN: down the pyramid, then up it again."""

    def __init__(self, channels: list[int], depth: int, style: Style) -> None:
        super().__init__()
        fine, middle, coarse = self.channels = channels
        self.reduce5, self.merge4 = (
            style.pointwise(coarse, middle),
            CrossStage(2 * middle, middle, depth, style, residual=False),
        )
        self.reduce4, self.out3 = (
            style.pointwise(middle, fine),
            CrossStage(2 * fine, fine, depth, style, residual=False),
        )
        self.shrink3, self.out4 = (
            style.spatial(fine, fine, 2),
            CrossStage(2 * fine, middle, depth, style, residual=False),
        )
        self.shrink4, self.out5 = (
            style.spatial(middle, middle, 2),
            CrossStage(2 * middle, coarse, depth, style, residual=False),
        )

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        reduced5 = self.reduce5(features[2])
        reduced4 = self.reduce4(self.merge4(_onto(reduced5, features[1])))
        out3 = self.out3(_onto(reduced4, features[0]))
        out4 = self.out4(torch.cat([self.shrink3(out3), reduced4], 1))
        return [out3, out4, self.out5(torch.cat([self.shrink4(out4), reduced5], 1))]


class TopDown(nn.Module):
    """YOLOv3's FPN."""

    def __init__(self, channels: list[int], style: Style) -> None:
        super().__init__()

        def five_convolutions(inputs: int, width: int) -> nn.Sequential:
            pairs = ((style.spatial(width, 2 * width), style.pointwise(2 * width, width)) for _ in range(2))
            return nn.Sequential(style.pointwise(inputs, width), *(layer for pair in pairs for layer in pair))

        fine, middle, coarse = self.channels = [channels[2] // 4, channels[2] // 2, channels[2]]
        self.reduce5, self.out4 = style.pointwise(coarse, middle), five_convolutions(middle + channels[1], middle)
        self.reduce4, self.out3 = style.pointwise(middle, fine), five_convolutions(fine + channels[0], fine)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        out4 = self.out4(_onto(self.reduce5(features[2]), features[1]))
        return [self.out3(_onto(self.reduce4(out4), features[0])), out4, features[2]]


class PooledTop(nn.Module):
    """SPPF on the coarsest map alone."""

    def __init__(self, channels: list[int], width: int, style: Style) -> None:
        super().__init__()
        self.pool, self.channels = PyramidPool(channels[-1], width, style), [width]

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return [self.pool(features[-1])]


def _xavier(conv: nn.Conv2d) -> nn.Conv2d:
    nn.init.xavier_uniform_(conv.weight)
    nn.init.zeros_(conv.get_parameter("bias"))
    return conv


class TopDownPyramid(nn.Module):
    """FPN, with a level for each of the backbone's."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(_xavier(Conv1x1(inputs, width)) for inputs in channels)
        self.outputs = nn.ModuleList(_xavier(Conv3x3(width, width)) for _ in channels)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        merged = [lateral(x) for lateral, x in zip(self.laterals, features, strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + upsampled(merged[level + 1])
        return [output(x) for output, x in zip(self.outputs, merged, strict=True)]


class FeaturePyramid(TopDownPyramid):
    """The same from P3, with P6 and P7 on top."""

    def __init__(self, channels: list[int], width: int, p6_from_backbone: bool, p7_after_relu: bool) -> None:
        super().__init__(channels, width)
        self.p6_from_backbone, self.p7_after_relu = p6_from_backbone, p7_after_relu
        self.p6, self.p7 = (
            _xavier(nn.Conv2d(inputs, width, 3, 2, 1))
            for inputs in (channels[-1] if p6_from_backbone else width, width)
        )

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        levels = super().forward(features)
        p6 = self.p6(features[-1] if self.p6_from_backbone else levels[-1])
        return [*levels, p6, self.p7(p6.relu() if self.p7_after_relu else p6)]
