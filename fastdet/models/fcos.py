"""FCOS (Tian et al., 2019): each point inside a box gives its distances to the sides, and its centre-ness."""

from typing import Any

from torch import Tensor

from fastdet.losses.fcos import decode_fcos, fcos_loss
from fastdet.losses.pyramid import DenseLoss, Size
from fastdet.models.detector import Targets
from fastdet.models.pyramid import PyramidDetector
from fastdet.models.towers import TowerHead


class Fcos(PyramidDetector):
    output_names: tuple[str, ...] = ("regression", "class_logits", "centerness_logits")
    p7_after_relu = True

    def __init__(self, classes: int, *, improved: bool = True, **options: Any) -> None:
        # A distance that starts under 0 would get no gradient through its ReLU.
        head = TowerHead(
            classes, norm=True, bias=improved, quality="reg" if improved else "cls", first_regression=improved
        )
        super().__init__(head, **options)
        self.improved = improved

    def assess(self, outputs: tuple[Tensor, ...], size: Size, targets: Targets) -> DenseLoss:
        reg, cls, centerness = outputs
        return fcos_loss(reg, cls, centerness, size, *targets, improved=self.improved, average_over_ranks=self.training)

    def decode(self, regression: Tensor, size: Size) -> Tensor:
        return decode_fcos(regression, size, improved=self.improved)

    def score_factor(self, outputs: tuple[Tensor, ...]) -> Tensor:
        return outputs[2]
