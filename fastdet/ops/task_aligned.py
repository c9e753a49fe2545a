from typing import Any

from torch import Tensor

from fastdet.contract import task_aligned as contract
from fastdet.contract.assignment import PerImage, pad_ground_truth
from fastdet.contract.common import check_flag
from fastdet.contract.task_aligned import AlignedAssignment, Problem
from fastdet.ops.assignment import assignment_fields, problem_fields, register_assigner
from fastdet.reference.task_aligned import solve


def task_aligned_assign(
    pred_boxes: Tensor,  # [B, A, 4], decoded
    pred_cls: Tensor,  # [B, A, C]
    anchors: Tensor,  # [A, 3] as x, y, stride; or [A, 4]
    gt_boxes: PerImage,  # [B, G, 4], or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    box_format: str = "xyxy",
    from_logits: bool = True,
    topk: int = 10,
    alpha: float = 0.5,
    beta: float = 6.0,
    min_size: float = 16.0,
    final_topk: int | None = None,
) -> AlignedAssignment:
    """Assign as Ultralytics' detectors do, by the metric score^alpha · CIoU^beta.

    A box takes the `topk` best anchors strictly inside it; a side under `min_size` pixels counts as that long.
    A contested anchor goes to the box with the highest CIoU, and each box then keeps its `final_topk` best
    (1 for a head without NMS). The result's `score` is the class target. docs/assigners.md gives the exact rules.
    """
    check_flag("from_logits", from_logits)
    truth = pad_ground_truth(gt_boxes, gt_labels, pred_boxes=pred_boxes)[:2]
    options = box_format, from_logits, topk, alpha, beta, min_size, final_topk
    return AlignedAssignment(*_op(pred_boxes, pred_cls, anchors, *truth, *options))


def _fields(p: Problem, result: AlignedAssignment) -> tuple[Any, ...]:
    return (
        *problem_fields(p.pred_boxes, p.pred_cls, p.anchors, None, p.gt_boxes, p.gt_labels, None, p.box_format, p.topk),
        *assignment_fields(result),
        p.from_logits,
        p.alpha,
        p.beta,
        p.min_size,
        min(p.final_topk or len(p.anchors), len(p.anchors)),
        result.score,
    )


_op = register_assigner("task_aligned_assign", Problem, contract.allocate, solve, _fields)
