from typing import NamedTuple

from torch import Tensor

from fastdet.contract.assignment import Assignment, check_predicted, check_weight, empty_assignment
from fastdet.contract.candidates import check_radius
from fastdet.contract.dynamic_k import check_topk


class Problem(NamedTuple):
    """dynamic_soft_label_assign's arguments, with the ground truth padded."""

    pred_boxes: Tensor
    pred_cls: Tensor
    anchors: Tensor
    gt_boxes: Tensor
    gt_labels: Tensor
    gt_centers: Tensor | None
    box_format: str
    center_radius: float
    topk: int
    iou_weight: float


def allocate(problem: Problem) -> Assignment:
    """Check the problem, and make room for its result."""
    check_radius(problem.center_radius)
    check_topk(problem.topk)
    check_weight("iou_weight", problem.iou_weight)
    check_predicted(problem.pred_boxes, problem.pred_cls, None, *problem[2:7])
    return empty_assignment(problem.gt_boxes, problem.anchors.shape[0], problem.topk)
