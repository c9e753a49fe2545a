from typing import NamedTuple

from torch import Tensor

from fastdet.contract.assignment import Assignment, check_anchored, empty_assignment
from fastdet.contract.common import shape_text
from fastdet.contract.dynamic_k import check_topk

MOST_LEVELS = 16  # Levels::kMost in csrc/core/backend.h


class Problem(NamedTuple):
    """atss_assign's arguments, with the ground truth padded."""

    anchor_boxes: Tensor
    gt_boxes: Tensor
    gt_labels: Tensor
    valid: Tensor | None
    box_format: str
    level_sizes: list[int]
    topk: int


def allocate(problem: Problem) -> Assignment:
    """Check the problem, and make room for its result."""
    anchor_boxes, sizes = problem.anchor_boxes, problem.level_sizes
    check_topk(problem.topk)
    if anchor_boxes.dim() != 2:
        raise ValueError(f"anchor_boxes has shape {shape_text(anchor_boxes)} but must be [A, 4], for all the images")
    check_anchored(*problem[:5])
    if not 1 <= len(sizes) <= MOST_LEVELS:
        raise ValueError(f"level_sizes lists {len(sizes)} levels but must list from 1 to {MOST_LEVELS}")
    if any(size < 0 for size in sizes) or sum(sizes) != anchor_boxes.shape[0]:
        raise ValueError(f"level_sizes is {sizes} but must count anchor_boxes' {anchor_boxes.shape[0]}, level by level")
    return empty_assignment(problem.gt_boxes, anchor_boxes.shape[0], problem.topk * len(sizes))
