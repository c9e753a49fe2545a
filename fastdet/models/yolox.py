"""YOLOX (Ge et al., 2021): anchor-free, with a decoupled head, trained by SimOTA."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from fastdet.contract.assignment import Assignment
from fastdet.contract.common import check_choice
from fastdet.contract.postprocess import Detections
from fastdet.contract.simota import CANDIDATE_RULES, radius_or_default
from fastdet.losses.one_to_one import one_to_one_loss
from fastdet.losses.yolox import yolox_loss
from fastdet.models.backbones import CspDarknet, Darknet53
from fastdet.models.blocks import Style
from fastdet.models.dense import DenseDetector
from fastdet.models.detector import Detector, Explanation, Targets
from fastdet.models.heads import DecoupledHead
from fastdet.models.necks import PathAggregation, TopDown
from fastdet.ops.candidates import candidate_masks
from fastdet.ops.postprocess import postprocess
from fastdet.ops.simota import simota_assign
from fastdet.ops.yolox_loss import decode_yolox
from fastdet.reference.assignment import pooled_iou
from fastdet.reference.dynamic_k import dynamic_k


class Yolox(DenseDetector):
    candidates = "center"  # SimOTA's rule; training sets this from its recipe

    def loss(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        return self._assess(self(images), images.shape, targets)[0]

    def _assess(
        self, outputs: tuple[Tensor, ...], size: torch.Size, targets: Targets
    ) -> tuple[dict[str, Tensor], Assignment]:
        reg, cls, obj = outputs[:3]
        loss = yolox_loss(
            reg, cls, obj, self.anchors(size, reg), *targets, candidates=self.candidates, use_l1=self.is_final_phase
        )
        return {"box": loss.box, "obj": loss.obj, "cls": loss.cls, "l1": loss.l1}, loss.assignment

    def explain(self, image: Tensor, targets: Targets) -> Explanation:
        reg, cls, obj = (output[0] for output in self(image)[:3])
        anchors, boxes = self.anchors(image.shape, reg), targets.boxes[0]
        predicted = decode_yolox(reg, anchors)
        in_box, in_center = candidate_masks(anchors, boxes, center_radius=radius_or_default(None, self.candidates))
        candidates = in_center if self.candidates == "center" else in_box | in_center
        k = dynamic_k(pooled_iou(boxes, predicted, candidates.any(0), "xyxy")[1], topk=10)
        result = simota_assign(predicted, cls, obj, anchors, boxes, targets.labels[0], candidates=self.candidates)
        return Explanation(anchors, candidates, k, result.gt_index)

    def detect(self, outputs: tuple[Tensor, ...], size: tuple[int, int], **options: Any) -> Detections:
        reg, cls, obj = outputs
        boxes = decode_yolox(reg, self.anchors(size, reg), box_format="cxcywh")
        return postprocess(boxes, cls, obj, from_logits=True, box_format="cxcywh", **options)


class EndToEndYolox(Yolox):
    """A selector, trained one-to-one, scales each score, so that an object's other anchors fall away without NMS."""

    output_names = (*Yolox.output_names, "selection_logits")

    def loss(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        _, cls, obj, selection = outputs = self(images)
        losses, assignment = self._assess(outputs, images.shape, targets)
        log_scores = logsigmoid(cls.detach().amax(-1).float()) + logsigmoid(obj.detach()[..., 0].float())
        return losses | {"selection": one_to_one_loss(selection, log_scores, assignment)}

    def detect(self, outputs: tuple[Tensor, ...], size: tuple[int, int], **options: Any) -> Detections:
        reg, cls, obj, selection = outputs
        selected = obj.float().sigmoid() * selection.float().sigmoid()
        return super().detect((reg, cls, selected.log() - (1 - selected).log()), size, **options)


def set_candidates(detector: Detector, rule: str) -> None:
    check_choice("candidates", rule, CANDIDATE_RULES)
    if isinstance(detector, Yolox):
        detector.candidates = rule
    elif rule != Yolox.candidates:
        raise ValueError(
            f"candidates is {rule}, but {detector.description.model} is not trained by SimOTA; leave it out"
        )


def csp_yolox(
    classes: int,
    *,
    width: int,
    depth: int,
    depthwise: bool = False,
    end_to_end: bool = False,
    activation: str = "silu",
    normalised: bool = False,
) -> Yolox:
    style = Style(depthwise, activation)
    backbone = CspDarknet(width, depth, style, normalised)
    return _assembled(backbone, PathAggregation(backbone.channels, depth, style), 4 * width, classes, style, end_to_end)


def darknet_yolox(
    classes: int, *, end_to_end: bool = False, activation: str = "lrelu", normalised: bool = False
) -> Yolox:
    style = Style(activation=activation)
    backbone = Darknet53(style, normalised)
    return _assembled(backbone, TopDown(backbone.channels, style), 256, classes, style, end_to_end)


def _assembled(
    backbone: nn.Module, neck: PathAggregation | TopDown, width: int, classes: int, style: Style, end_to_end: bool
) -> Yolox:
    head = DecoupledHead(
        neck.channels, width, classes, style, stems=True, objectness_with_classes=False, selects=end_to_end
    )
    return (EndToEndYolox if end_to_end else Yolox)(backbone, neck, head, (8, 16, 32))
