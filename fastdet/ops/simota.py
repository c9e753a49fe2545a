from typing import Any

from torch import Tensor

from fastdet.contract import simota as contract
from fastdet.contract.assignment import Assignment, PerImage, pad_ground_truth
from fastdet.contract.common import check_flag, one_per_anchor
from fastdet.contract.simota import CANDIDATE_RULES, Problem
from fastdet.ops.assignment import assignment_fields, problem_fields, register_assigner
from fastdet.reference.simota import solve


def simota_assign(
    pred_boxes: Tensor,  # [B, A, 4], decoded
    pred_cls: Tensor,  # [B, A, C]
    pred_obj: Tensor | None,  # [B, A] or [B, A, 1]
    anchors: Tensor,  # [A, 3] as x, y, stride; or [A, 4] as x, y, stride_x, stride_y
    gt_boxes: PerImage,  # [B, G, 4], or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    box_format: str = "xyxy",
    from_logits: bool = True,
    candidates: str = "box_or_center",
    center_radius: float | None = None,
    gt_centers: PerImage | None = None,  # [B, G, 2], in place of the boxes' centres
    topk: int = 10,
    iou_weight: float = 3.0,
    cls_weight: float = 1.0,
) -> Assignment:
    """Choose the anchors that learn each ground-truth box, by SimOTA, for a whole batch.

    `candidates="box_or_center"` is the rule of the YOLOX paper, YOLOX 0.3.0 and MMDetection, and `"center"`
    that of today's YOLOX; `center_radius` defaults to their 2.5 and 1.5 strides. `box_format` applies to the
    predictions, the ground truth and the result. One image may leave out B everywhere. Ties go to the lower
    index, and nothing has a gradient. docs/ops.md gives the exact rules.
    """
    check_flag("from_logits", from_logits)
    truth = pad_ground_truth(gt_boxes, gt_labels, gt_centers, pred_boxes=pred_boxes)
    radius = contract.radius_or_default(center_radius, candidates)
    options = box_format, from_logits, candidates, radius, topk, iou_weight, cls_weight
    return Assignment(*_op(pred_boxes, pred_cls, pred_obj, anchors, *truth, *options))


def _fields(p: Problem, result: Assignment) -> tuple[Any, ...]:
    return (
        *problem_fields(
            p.pred_boxes, p.pred_cls, p.anchors, None, p.gt_boxes, p.gt_labels, p.gt_centers, p.box_format, p.topk
        ),
        *assignment_fields(result),
        one_per_anchor(p.pred_obj, p.pred_boxes),
        p.from_logits,
        CANDIDATE_RULES[p.candidates],
        p.center_radius,
        p.iou_weight,
        p.cls_weight,
    )


_op = register_assigner("simota_assign", Problem, contract.allocate, solve, _fields)
