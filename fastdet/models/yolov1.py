"""A modernised YOLOv1: a ResNet, SPPF, and a decoupled head on one grid."""

from typing import Any

from torch import Tensor

from fastdet.contract.postprocess import Detections
from fastdet.losses.yolov1 import decode_yolov1, yolov1_loss
from fastdet.models.blocks import Style
from fastdet.models.dense import DenseDetector
from fastdet.models.detector import STRIDE, Explanation, Targets, padded_size
from fastdet.models.heads import DecoupledHead
from fastdet.models.necks import PooledTop
from fastdet.models.resnets import ResNet
from fastdet.ops.postprocess import postprocess

WIDTH = 512


class YoloV1(DenseDetector):
    def __init__(self, classes: int, *, depth: int, depthwise: bool = False, pretrained: bool = False) -> None:
        style = Style(depthwise=depthwise, activation="lrelu")
        backbone = ResNet(f"resnet{depth}", levels=1, pretrained=pretrained)
        neck = PooledTop(backbone.channels, WIDTH, style)
        head = DecoupledHead(neck.channels, WIDTH, classes, style, stems=False, objectness_with_classes=True)
        super().__init__(backbone, neck, head, (STRIDE,))

    def loss(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        reg, cls, obj = self(images)
        size = padded_size((images.shape[2], images.shape[3]))
        loss = yolov1_loss(reg, cls, obj, size, *targets, stride=STRIDE, squared_weight=self.squared_weight)
        return {"box": loss.box, "obj": loss.obj, "cls": loss.cls}

    def explain(self, image: Tensor, targets: Targets) -> Explanation:
        (reg, cls, obj), boxes = self(image), targets.boxes[0]
        anchors, size = self.anchors(image.shape, reg), padded_size((image.shape[2], image.shape[3]))
        candidates = ((boxes[:, None, :2] + boxes[:, None, 2:]) / 2 // STRIDE == anchors[:, :2] // STRIDE).all(-1)
        return Explanation(
            anchors,
            candidates,
            candidates.sum(1),
            yolov1_loss(reg, cls, obj, size, *targets, stride=STRIDE).gt_index[0],
        )

    def detect(self, outputs: tuple[Tensor, ...], size: tuple[int, int], **options: Any) -> Detections:
        reg, cls, obj = outputs
        roots = cls.float().sigmoid().sqrt(), obj.float().sigmoid().sqrt()  # the score is sqrt(obj * cls)
        return postprocess(decode_yolov1(reg, self.anchors(size, reg)), *roots, from_logits=False, **options)
