from typing import NamedTuple

from torch import Tensor

from fastdet.contract.assignment import Assignment
from fastdet.contract.common import (
    BOX_FORMATS,
    check_anchors,
    check_box_rows,
    check_choice,
    check_counts,
    check_predictions,
    check_shape,
    check_tensors,
    one_per_anchor,
    shape_text,
)

BOX_LOSSES = ("iou_squared", "iou", "giou", "diou", "ciou")


class HeadOutputs(NamedTuple):
    """A YOLOX head's outputs, or their gradients: the first three, or `decoded` and, for the L1 loss, `reg`."""

    reg: Tensor | None  # [B, A, 4], raw
    cls: Tensor | None = None  # [B, A, C], logits
    obj: Tensor | None = None  # [B, A] or [B, A, 1], logits
    decoded: Tensor | None = None  # [B, A, 5 + C], as YOLOX's own head gives it: cxcywh, objectness and classes

    def split(self) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor]:
        """Give the regression, the decoded boxes, the class logits, and the objectness as [B, A]."""
        if self.decoded is not None:
            return self.reg, self.decoded[..., :4], self.decoded[..., 5:], self.decoded[..., 4]
        assert self.cls is not None, "checked"
        obj = one_per_anchor(self.obj, self.cls)
        assert obj is not None, "checked"
        return self.reg, None, self.cls, obj


class YoloxTargets(NamedTuple):
    """What those outputs are to learn, and how."""

    anchors: Tensor
    positive_index: Tensor  # this and the next three are an Assignment's
    labels: Tensor
    iou: Tensor
    boxes: Tensor
    box_format: str
    box_loss: str
    box_weight: float
    use_l1: bool

    @staticmethod
    def of(
        assignment: Assignment, anchors: Tensor, box_format: str, box_loss: str, box_weight: float, use_l1: bool
    ) -> "YoloxTargets":
        fields = assignment.positive_index, assignment.labels, assignment.iou, assignment.boxes
        return YoloxTargets(anchors, *fields, box_format, box_loss, box_weight, use_l1)


def check_decoding(pred_reg: Tensor, anchors: Tensor, box_format: str) -> None:
    check_choice("box_format", box_format, BOX_FORMATS)
    check_tensors(pred_reg=pred_reg, anchors=anchors)
    check_box_rows("pred_reg", pred_reg, "A")
    check_anchors(anchors, pred_reg=pred_reg)


def check(outputs: HeadOutputs, targets: YoloxTargets, counts: Tensor) -> None:
    check_choice("box_format", targets.box_format, BOX_FORMATS)
    check_choice("box_loss", targets.box_loss, BOX_LOSSES)
    anchors, positive_index, labels, iou, boxes = targets[:5]
    reg, cls, obj, decoded = outputs
    check_tensors(anchors=anchors, positive_index=positive_index, labels=labels, iou=iou, boxes=boxes, counts=counts)
    check_tensors(anchors=anchors, pred_reg=reg, pred_cls=cls, pred_obj=obj, decoded=decoded)
    check_box_rows("boxes", boxes, "A")
    check_anchors(anchors, boxes=boxes)
    rows = boxes.shape[:-1]
    for name, field in ("labels", labels), ("iou", iou):
        check_shape(name, field, rows, "one for each anchor")
    check_shape("positive_index", positive_index, (*rows[:-1], *positive_index.shape[-1:]), "a row for each image")
    if counts.dim() > 1:
        raise ValueError(f"counts has shape {shape_text(counts)} but must be a number, or one for each image")

    if reg is not None:
        check_shape("pred_reg", reg, boxes.shape, "a row for each anchor")
    if decoded is None and reg is not None and cls is not None and obj is not None:
        check_predictions(reg, cls, obj)
        classes = cls.shape[-1]
    elif decoded is not None and cls is None and obj is None and (reg is not None or not targets.use_l1):
        classes = max(decoded.shape[-1] - 5, 0) if decoded.dim() else 0
        check_shape("decoded", decoded, (*rows, 5 + classes), "each anchor's box, objectness and classes")
    else:
        raise ValueError("give pred_reg, pred_cls and pred_obj; or decoded, with pred_reg for the L1 loss")
    check_counts(anchors=rows[-1], classes=classes)
