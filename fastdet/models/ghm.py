"""GHM (Li et al., 2019): RetinaNet, with each example weighted by the inverse density of its gradient's norm."""

from typing import Any

import torch
from torch import Tensor

from fastdet.losses.ghm import ghm_loss
from fastdet.losses.pyramid import DenseLoss, Size
from fastdet.models.detector import Targets
from fastdet.models.retinanet import RetinaNet


class Ghm(RetinaNet):
    class_counts: Tensor
    box_counts: Tensor

    def __init__(self, classes: int, **options: Any) -> None:
        super().__init__(classes, **options)
        self.register_buffer("class_counts", torch.zeros(30))
        self.register_buffer("box_counts", torch.zeros(10))

    def assess(self, outputs: tuple[Tensor, ...], size: Size, targets: Targets) -> DenseLoss:
        reg, cls = outputs
        counts = {name: own if self.training else own.clone() for name, own in self.named_buffers(recurse=False)}
        return ghm_loss(reg, cls, size, *targets, **counts)
