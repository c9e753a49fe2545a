from typing import NamedTuple

import torch
from torch import Tensor

from fastdet.contract.assignment import check_predicted, check_weight, empty_assignment
from fastdet.contract.dynamic_k import check_topk


class AlignedAssignment(NamedTuple):
    """An Assignment whose `iou` is the CIoU, held at 0 or more, with each anchor's class target."""

    gt_index: Tensor
    labels: Tensor
    iou: Tensor
    foreground: Tensor
    boxes: Tensor
    num_positives: Tensor
    positive_index: Tensor
    score: Tensor  # [B, A] float32, 0 for background


class Problem(NamedTuple):
    """task_aligned_assign's arguments, with the ground truth padded."""

    pred_boxes: Tensor
    pred_cls: Tensor
    anchors: Tensor
    gt_boxes: Tensor
    gt_labels: Tensor
    box_format: str
    from_logits: bool
    topk: int
    alpha: float
    beta: float
    min_size: float
    final_topk: int | None


def allocate(problem: Problem) -> AlignedAssignment:
    """Check the problem, and make room for its result."""
    check_topk(problem.topk)
    if problem.final_topk is not None:
        check_topk(problem.final_topk, "final_topk")
    check_weight("alpha", problem.alpha)
    check_weight("beta", problem.beta)
    check_weight("min_size", problem.min_size)
    check_predicted(*problem[:2], None, *problem[2:5], None, problem.box_format)
    per_box = min(problem.topk, problem.final_topk or problem.topk)
    result = empty_assignment(problem.gt_boxes, problem.anchors.shape[0], per_box)
    return AlignedAssignment(*result, torch.empty_like(result.iou))
