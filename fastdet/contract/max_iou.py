from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdet.contract.assignment import check_anchored
from fastdet.contract.common import check_fraction


class IouAssignment(NamedTuple):
    """What each anchor is to learn. An input without B gives fields without it."""

    gt_index: Tensor  # [B, A] int64, -1 unless foreground
    labels: Tensor  # [B, A] int64, -1 unless foreground
    iou: Tensor  # [B, A] float32, the anchor's highest with any box
    foreground: Tensor  # [B, A] bool
    ignored: Tensor  # [B, A] bool: neither foreground nor background


class Problem(NamedTuple):
    """max_iou_assign's arguments, with the ground truth padded."""

    anchor_boxes: Tensor
    gt_boxes: Tensor
    gt_labels: Tensor
    valid: Tensor | None
    box_format: str
    positive_iou: float
    negative_low: float
    negative_high: float
    low_quality_iou: float | None
    all_ties: bool


def negative_range(negative_iou: float | Sequence[float]) -> tuple[float, float]:
    if not isinstance(negative_iou, Sequence):
        return 0.0, negative_iou
    if len(negative_iou) != 2 or not negative_iou[0] <= negative_iou[1]:
        raise ValueError(f"negative_iou is {negative_iou} but must be a threshold, or a range (low, high)")
    return negative_iou[0], negative_iou[1]


def allocate(problem: Problem) -> IouAssignment:
    """Check the problem, and make room for its result."""
    check_fraction("positive_iou", problem.positive_iou)
    check_fraction("negative_iou", problem.negative_low)
    check_fraction("negative_iou", problem.negative_high)
    check_fraction("low_quality_iou", problem.low_quality_iou or 0)
    check_anchored(*problem[:5])
    shape = *problem.gt_boxes.shape[:-2], problem.anchor_boxes.shape[-2]
    dtypes = torch.int64, torch.int64, torch.float32, torch.bool, torch.bool
    return IouAssignment(*(problem.gt_boxes.new_empty(shape, dtype=dtype) for dtype in dtypes))
