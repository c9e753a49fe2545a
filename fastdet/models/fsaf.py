"""FSAF (Zhu et al., 2019): an anchor-free branch, in which each box trains on the level that suits it at the time."""

from typing import Any

import torch
from torch import Tensor

from fastdet.losses.fsaf import decode_fsaf, fsaf_loss
from fastdet.losses.pyramid import DenseLoss, Size, level_sizes
from fastdet.losses.retinanet import ANCHORS_A_CELL, decode_retinanet, retinanet_loss
from fastdet.models.detector import Targets
from fastdet.models.pyramid import PyramidDetector
from fastdet.models.towers import TowerHead, as_rows, class_predictor, convolution

FIRST_DISTANCE = 0.25  # one stride; under 0 it would get no gradient
FREE_WEIGHT = 0.5


class FreeFsaf(PyramidDetector):
    p6_from_backbone, cell_offset = True, 0

    def __init__(self, classes: int, **options: Any) -> None:
        super().__init__(TowerHead(classes, first_regression=FIRST_DISTANCE), **options)

    def assess(self, outputs: tuple[Tensor, ...], size: Size, targets: Targets) -> DenseLoss:
        reg, cls = outputs
        return fsaf_loss(reg, cls, size, *targets)

    def decode(self, regression: Tensor, size: Size) -> Tensor:
        return decode_fsaf(regression, size)


class _BothBranches(TowerHead):
    """The anchor-free rows, then RetinaNet's, from the same towers."""

    def __init__(self, classes: int) -> None:
        super().__init__(classes, first_regression=FIRST_DISTANCE)
        self.anchor_cls, self.anchor_reg = class_predictor(ANCHORS_A_CELL * classes), convolution(ANCHORS_A_CELL * 4)

    def predict(self, for_cls: list[Tensor], for_reg: list[Tensor]) -> tuple[Tensor, ...]:
        return (
            as_rows((predictor(x) for predictor in (self.reg, self.anchor_reg) for x in for_reg), 4),
            as_rows((predictor(x) for predictor in (self.cls, self.anchor_cls) for x in for_cls), self.classes),
        )


class Fsaf(PyramidDetector):
    p6_from_backbone, cell_offset = True, 0

    def __init__(self, classes: int, **options: Any) -> None:
        super().__init__(_BothBranches(classes), **options)

    def assess(self, outputs: tuple[Tensor, ...], size: Size, targets: Targets) -> DenseLoss:
        (free_reg, reg), (free_cls, cls) = (_branches(output, size) for output in outputs)
        free, anchored = fsaf_loss(free_reg, free_cls, size, *targets), retinanet_loss(reg, cls, size, *targets)
        weighted = {f"free_{name}": FREE_WEIGHT * part for name, part in free.parts.items()}
        return DenseLoss.of(torch.cat([free.gt_index, anchored.gt_index], 1), **anchored.parts, **weighted)

    def decode(self, regression: Tensor, size: Size) -> Tensor:
        free, anchored = _branches(regression, size)
        return torch.cat([decode_fsaf(free, size), decode_retinanet(anchored, size)], 1)

    def points(self, size: Size, device: torch.device) -> Tensor:
        cells = super().points(size, device)
        return torch.cat([cells, cells.repeat_interleave(ANCHORS_A_CELL, 0)])


def _branches(rows: Tensor, size: Size) -> tuple[Tensor, ...]:
    cells = sum(level_sizes(size))
    return rows.split_with_sizes([cells, ANCHORS_A_CELL * cells], 1)
