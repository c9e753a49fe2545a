"""RetinaNet (Lin et al., 2017): nine anchors a cell, matched by IoU, and the focal loss."""

from typing import Any

import torch
from torch import Tensor

from fastdet.losses.pyramid import DenseLoss, Size
from fastdet.losses.retinanet import ANCHORS_A_CELL, decode_retinanet, retinanet_loss
from fastdet.models.detector import Targets
from fastdet.models.pyramid import PyramidDetector
from fastdet.models.towers import TowerHead


class RetinaNet(PyramidDetector):
    p6_from_backbone, cell_offset = True, 0

    def __init__(self, classes: int, **options: Any) -> None:
        super().__init__(TowerHead(classes, ANCHORS_A_CELL), **options)

    def assess(self, outputs: tuple[Tensor, ...], size: Size, targets: Targets) -> DenseLoss:
        reg, cls = outputs
        return retinanet_loss(reg, cls, size, *targets)

    def decode(self, regression: Tensor, size: Size) -> Tensor:
        return decode_retinanet(regression, size)

    def points(self, size: Size, device: torch.device) -> Tensor:
        return super().points(size, device).repeat_interleave(ANCHORS_A_CELL, 0)
