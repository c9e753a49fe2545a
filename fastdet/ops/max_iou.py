import math
from typing import Any

from torch import Tensor

from fastdet.contract import max_iou as contract
from fastdet.contract.assignment import PerImage, pad_ground_truth
from fastdet.contract.common import check_flag
from fastdet.contract.max_iou import IouAssignment, Problem
from fastdet.ops.assignment import problem_fields, register_assigner
from fastdet.reference.max_iou import solve


def max_iou_assign(
    anchor_boxes: Tensor,  # [A, 4], or [B, A, 4] such as proposals
    gt_boxes: PerImage,  # [B, G, 4], or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    box_format: str = "xyxy",
    positive_iou: float = 0.5,
    negative_iou: float | tuple[float, float] = 0.4,
    low_quality_iou: float | None = 0.0,
    all_ties: bool = True,
    valid: Tensor | None = None,  # [B, A] bool; False leaves an anchor out
) -> IouAssignment:
    """Assign by IoU thresholds, as RetinaNet and the R-CNNs do.

    An anchor goes to its best box from `positive_iou` up, is background below `negative_iou` (or within that
    range), and is otherwise ignored. A box also takes its own best anchor if their IoU reaches `low_quality_iou`
    (None: never), and with `all_ties` every anchor that is as good. docs/assigners.md gives the exact rules.
    """
    check_flag("all_ties", all_ties)
    truth = pad_ground_truth(gt_boxes, gt_labels, anchor_boxes=anchor_boxes)[:2]
    options = box_format, positive_iou, *contract.negative_range(negative_iou), low_quality_iou, all_ties
    return IouAssignment(*_op(anchor_boxes, *truth, valid, *options))


def _fields(p: Problem, result: IouAssignment) -> tuple[Any, ...]:
    return (
        *problem_fields(p.anchor_boxes, None, None, p.valid, p.gt_boxes, p.gt_labels, None, p.box_format, 1),
        p.positive_iou,
        p.negative_low,
        p.negative_high,
        math.inf if p.low_quality_iou is None else p.low_quality_iou,
        p.all_ties,
        result.gt_index,
        result.iou,
        result.foreground,
        result.labels,
        result.ignored,
    )


_op = register_assigner("max_iou_assign", Problem, contract.allocate, solve, _fields)
