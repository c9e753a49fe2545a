"""FoveaBox (Kong et al., 2020): a box's shrunk centre is positive, on the levels that suit its scale."""

from typing import Any

from torch import Tensor

from fastdet.losses.foveabox import decode_foveabox, foveabox_loss
from fastdet.losses.pyramid import DenseLoss, Size
from fastdet.models.detector import Targets
from fastdet.models.pyramid import PyramidDetector
from fastdet.models.towers import TowerHead


class FoveaBox(PyramidDetector):
    p6_from_backbone, border = True, 1

    def __init__(self, classes: int, **options: Any) -> None:
        super().__init__(TowerHead(classes), **options)

    def assess(self, outputs: tuple[Tensor, ...], size: Size, targets: Targets) -> DenseLoss:
        reg, cls = outputs
        return foveabox_loss(reg, cls, size, *targets)

    def decode(self, regression: Tensor, size: Size) -> Tensor:
        return decode_foveabox(regression, size)
