"""ATSS (Zhang et al., 2020): one anchor a cell, and for each box an IoU threshold of its own."""

from typing import Any

from torch import Tensor

from fastdet.losses.atss import atss_loss, decode_atss
from fastdet.losses.pyramid import DenseLoss, Size
from fastdet.models.detector import Targets
from fastdet.models.pyramid import PyramidDetector
from fastdet.models.towers import TowerHead


class Atss(PyramidDetector):
    output_names = ("regression", "class_logits", "centerness_logits")
    cell_offset = 0

    def __init__(self, classes: int, **options: Any) -> None:
        super().__init__(TowerHead(classes, norm=True, bias=False, quality="reg"), **options)

    def assess(self, outputs: tuple[Tensor, ...], size: Size, targets: Targets) -> DenseLoss:
        reg, cls, centerness = outputs
        return atss_loss(reg, cls, centerness, size, *targets, average_over_ranks=self.training)

    def decode(self, regression: Tensor, size: Size) -> Tensor:
        return decode_atss(regression, size)

    def score_factor(self, outputs: tuple[Tensor, ...]) -> Tensor:
        return outputs[2]
