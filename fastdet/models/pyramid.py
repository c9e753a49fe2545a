"""What the detectors on a ResNet and an FPN share."""

import abc
from typing import Any

import torch
from torch import Tensor, nn

from fastdet.contract.postprocess import Detections
from fastdet.losses.deltas import clipped
from fastdet.losses.pyramid import STRIDES, DenseLoss, Size
from fastdet.models.dense import DenseDetector
from fastdet.models.detector import Explanation, Targets, padded_size
from fastdet.models.necks import FeaturePyramid
from fastdet.models.resnets import FixedResNet
from fastdet.ops.candidates import candidate_masks
from fastdet.ops.postprocess import postprocess
from fastdet.reference.anchors import anchor_grid

WIDTH = 256


class PyramidDetector(DenseDetector):
    output_names: tuple[str, ...] = ("regression", "class_logits")
    multi_label = True
    p6_from_backbone, p7_after_relu = False, False
    cell_offset = 0.5  # where in its cell an anchor lies
    border = 0  # boxes are cut to this many pixels short of the right and bottom edges

    def __init__(self, head: nn.Module, *, backbone: str, caffe: bool = False, pretrained: bool = False) -> None:
        resnet = FixedResNet(backbone, levels=3, caffe=caffe, pretrained=pretrained)
        neck = FeaturePyramid(resnet.channels, WIDTH, self.p6_from_backbone, self.p7_after_relu)
        super().__init__(resnet, neck, head, STRIDES)

    @abc.abstractmethod
    def assess(self, outputs: tuple[Tensor, ...], size: Size, targets: Targets) -> DenseLoss: ...

    @abc.abstractmethod
    def decode(self, regression: Tensor, size: Size) -> Tensor:
        """Give xyxy boxes."""

    def score_factor(self, outputs: tuple[Tensor, ...]) -> Tensor | None:
        """Give the logits by whose sigmoid each anchor's class scores are multiplied."""
        return None

    def points(self, size: Size, device: torch.device) -> Tensor:  # [A, 3]
        return anchor_grid(size, STRIDES, self.cell_offset, device)

    def loss(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        return self.assess(self(images), padded_size((images.shape[2], images.shape[3])), targets).parts

    def explain(self, image: Tensor, targets: Targets) -> Explanation:
        size = padded_size((image.shape[2], image.shape[3]))
        gt_index = self.assess(self(image), size, targets).gt_index[0]
        return explanation_of(self.points(size, image.device), targets.boxes[0], gt_index)

    def detect(self, outputs: tuple[Tensor, ...], size: Size, **options: Any) -> Detections:
        inner = size[0] - self.border, size[1] - self.border
        boxes = clipped(self.decode(outputs[0], padded_size(size)), inner, drop_empty=True)
        # Across classes, a box's best would suppress its others anyway.
        options.setdefault("multi_label", self.multi_label and not options.get("class_agnostic"))
        return postprocess(boxes, outputs[1], self.score_factor(outputs), from_logits=True, **options)


def explanation_of(points: Tensor, boxes: Tensor, gt_index: Tensor) -> Explanation:
    """Where there is no k, it is the number of positives, and the candidates are the anchors inside the box."""
    candidates, positives = (
        torch.zeros(len(boxes), len(points), dtype=torch.bool, device=points.device),
        (gt_index >= 0).nonzero()[:, 0],
    )
    for own, part in zip(candidates.split(16), boxes.split(16), strict=True):
        own.copy_(candidate_masks(points, part)[0])
    candidates[gt_index[positives], positives] = True
    return Explanation(points, candidates, gt_index[positives].bincount(minlength=len(boxes)), gt_index)
