from typing import Any

from torch import Tensor

from fastdet.contract import soft_label as contract
from fastdet.contract.assignment import Assignment, PerImage, pad_ground_truth
from fastdet.contract.soft_label import Problem
from fastdet.ops.assignment import assignment_fields, problem_fields, register_assigner
from fastdet.reference.soft_label import solve


def dynamic_soft_label_assign(
    pred_boxes: Tensor,  # [B, A, 4], decoded
    pred_cls: Tensor,  # [B, A, C], logits
    anchors: Tensor,  # [A, 3] as x, y, stride; or [A, 4]
    gt_boxes: PerImage,  # [B, G, 4], or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    box_format: str = "xyxy",
    gt_centers: PerImage | None = None,  # [B, G, 2], in place of the boxes' centres
    center_radius: float = 3.0,
    topk: int = 13,
    iou_weight: float = 3.0,
) -> Assignment:
    """Assign as RTMDet does: dynamic k, by a cost whose class target is the IoU.

    A box may take any anchor that lies in some box of the image. Its cost grows tenfold with each stride of
    distance from the box's centre, and is 1 at `center_radius` strides. docs/assigners.md gives the exact rules.
    """
    truth = pad_ground_truth(gt_boxes, gt_labels, gt_centers, pred_boxes=pred_boxes)
    return Assignment(*_op(pred_boxes, pred_cls, anchors, *truth, box_format, center_radius, topk, iou_weight))


def _fields(p: Problem, result: Assignment) -> tuple[Any, ...]:
    return (
        *problem_fields(
            p.pred_boxes, p.pred_cls, p.anchors, None, p.gt_boxes, p.gt_labels, p.gt_centers, p.box_format, p.topk
        ),
        *assignment_fields(result),
        p.center_radius,
        p.iou_weight,
    )


_op = register_assigner("dynamic_soft_label_assign", Problem, contract.allocate, solve, _fields)
