from typing import NamedTuple

from torch import Tensor

from fastdet.contract.assignment import Assignment, check_predicted, check_weight, empty_assignment
from fastdet.contract.candidates import check_radius
from fastdet.contract.common import check_choice
from fastdet.contract.dynamic_k import check_topk

CANDIDATE_RULES = {"box_or_center": 0, "center": 1}


class Problem(NamedTuple):
    """simota_assign's arguments, with the ground truth padded and the defaults filled in."""

    pred_boxes: Tensor
    pred_cls: Tensor
    pred_obj: Tensor | None
    anchors: Tensor
    gt_boxes: Tensor
    gt_labels: Tensor
    gt_centers: Tensor | None
    box_format: str
    from_logits: bool
    candidates: str
    center_radius: float
    topk: int
    iou_weight: float
    cls_weight: float


def radius_or_default(center_radius: float | None, candidates: str) -> float:
    if center_radius is not None:
        return center_radius
    return 1.5 if candidates == "center" else 2.5


def allocate(problem: Problem) -> Assignment:
    """Check the problem, and make room for its result."""
    check_choice("candidates", problem.candidates, CANDIDATE_RULES)
    check_radius(problem.center_radius)
    check_topk(problem.topk)
    check_weight("iou_weight", problem.iou_weight)
    check_weight("cls_weight", problem.cls_weight)
    check_predicted(*problem[:8])
    return empty_assignment(problem.gt_boxes, problem.anchors.shape[0], problem.topk)
