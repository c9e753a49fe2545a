"""YOLOX (Ge et al., 2021): anchor-free, with a decoupled head, trained by SimOTA."""

from typing import Any

from torch import Tensor

from fastdet.contract.postprocess import Detections
from fastdet.contract.simota import radius_or_default
from fastdet.losses.yolox import decode_yolox, yolox_loss
from fastdet.models.backbones import CspDarknet, Darknet53
from fastdet.models.blocks import Style
from fastdet.models.dense import DenseDetector
from fastdet.models.detector import Explanation, Targets
from fastdet.models.heads import DecoupledHead
from fastdet.models.necks import PathAggregation, TopDown
from fastdet.ops.candidates import candidate_masks
from fastdet.ops.postprocess import postprocess
from fastdet.ops.simota import simota_assign
from fastdet.reference.assignment import pooled_iou
from fastdet.reference.dynamic_k import dynamic_k


class Yolox(DenseDetector):
    def loss(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        reg, cls, obj = self(images)
        loss = yolox_loss(
            reg, cls, obj, self.anchors(images.shape, reg), *targets, candidates="center", use_l1=self.is_final_phase
        )
        return {"box": loss.box, "obj": loss.obj, "cls": loss.cls, "l1": loss.l1}

    def explain(self, image: Tensor, targets: Targets) -> Explanation:
        reg, cls, obj = (output[0] for output in self(image))
        anchors, boxes = self.anchors(image.shape, reg), targets.boxes[0]
        predicted = decode_yolox(reg, anchors)
        _, candidates = candidate_masks(anchors, boxes, center_radius=radius_or_default(None, "center"))
        k = dynamic_k(pooled_iou(boxes, predicted, candidates.any(0), "xyxy")[1], topk=10)
        result = simota_assign(predicted, cls, obj, anchors, boxes, targets.labels[0], candidates="center")
        return Explanation(anchors, candidates, k, result.gt_index)

    def detect(self, outputs: tuple[Tensor, ...], size: tuple[int, int], **options: Any) -> Detections:
        reg, cls, obj = outputs
        boxes = decode_yolox(reg, self.anchors(size, reg), box_format="cxcywh")
        return postprocess(boxes, cls, obj, from_logits=True, box_format="cxcywh", **options)


def csp_yolox(classes: int, *, width: int, depth: int, depthwise: bool = False) -> Yolox:
    style = Style(depthwise=depthwise)
    backbone = CspDarknet(width, depth, style)
    neck = PathAggregation(backbone.channels, depth, style)
    head = DecoupledHead(neck.channels, 4 * width, classes, style, stems=True, objectness_with_classes=False)
    return Yolox(backbone, neck, head, (8, 16, 32))


def darknet_yolox(classes: int) -> Yolox:
    style = Style(leaky=True)
    backbone = Darknet53(style)
    neck = TopDown(backbone.channels, style)
    return Yolox(
        backbone,
        neck,
        DecoupledHead(neck.channels, 256, classes, style, stems=True, objectness_with_classes=False),
        (8, 16, 32),
    )
