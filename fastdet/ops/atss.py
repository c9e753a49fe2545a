from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastdet.contract import atss as contract
from fastdet.contract.assignment import Assignment, PerImage, pad_ground_truth
from fastdet.contract.atss import Problem
from fastdet.ops.assignment import assignment_fields, problem_fields, register_assigner
from fastdet.reference.atss import solve


def atss_assign(
    anchor_boxes: Tensor,  # [A, 4], level by level
    gt_boxes: PerImage,  # [B, G, 4], or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    level_sizes: Sequence[int],  # the number of anchors on each level
    box_format: str = "xyxy",
    topk: int = 9,
    valid: Tensor | None = None,  # [B, A] bool; False leaves an anchor out
) -> Assignment:
    """Assign by adaptive training sample selection (ATSS).

    A box picks the `topk` anchors nearest its centre on each level, and takes those inside it whose IoU reaches
    the mean plus the standard deviation of the picks. A contested anchor goes to the highest IoU.
    docs/assigners.md gives the exact rules.
    """
    truth = pad_ground_truth(gt_boxes, gt_labels, anchor_boxes=anchor_boxes)[:2]
    return Assignment(*_op(anchor_boxes, *truth, valid, box_format, list(level_sizes), topk))


def _fields(p: Problem, result: Assignment) -> tuple[Any, ...]:
    return (
        *problem_fields(p.anchor_boxes, None, None, p.valid, p.gt_boxes, p.gt_labels, None, p.box_format, p.topk),
        *assignment_fields(result),
        p.level_sizes,
    )


_op = register_assigner("atss_assign", Problem, contract.allocate, solve, _fields)
