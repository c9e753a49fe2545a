"""OTA (Ge et al., 2021): FCOS, assigned by optimal transport, and predicting IoU in place of centre-ness."""

from torch import Tensor

from fastdet.losses.ota import ota_loss
from fastdet.losses.pyramid import DenseLoss, Size
from fastdet.models.detector import Targets
from fastdet.models.fcos import Fcos


class Ota(Fcos):
    output_names = ("regression", "class_logits", "iou_logits")
    weigh_by_iou = False  # training sets this from its recipe

    def assess(self, outputs: tuple[Tensor, ...], size: Size, targets: Targets) -> DenseLoss:
        reg, cls, iou = outputs
        return ota_loss(reg, cls, iou, size, *targets, average_over_ranks=self.training, weigh_by_iou=self.weigh_by_iou)
