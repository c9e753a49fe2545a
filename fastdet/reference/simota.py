from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastdet.contract import simota as contract
from fastdet.contract.assignment import Assignment, PerImage, pad_ground_truth
from fastdet.contract.common import check_flag
from fastdet.contract.simota import Problem
from fastdet.reference.assignment import assignment_of, ground_truth, pooled_iou, solve_each_image
from fastdet.reference.candidates import masks
from fastdet.reference.dynamic_k import dynamic_k, match


def simota_assign(
    pred_boxes: Tensor,  # [B, A, 4]
    pred_cls: Tensor,  # [B, A, C]
    pred_obj: Tensor | None,  # [B, A] or [B, A, 1]
    anchors: Tensor,  # [A, 3] or [A, 4]
    gt_boxes: PerImage,  # [B, G, 4]
    gt_labels: PerImage,  # [B, G]
    *,
    box_format: str = "xyxy",
    from_logits: bool = True,
    candidates: str = "box_or_center",
    center_radius: float | None = None,
    gt_centers: PerImage | None = None,  # [B, G, 2]
    topk: int = 10,
    iou_weight: float = 3.0,
    cls_weight: float = 1.0,
) -> Assignment:
    """See `fastdet.simota_assign`."""
    check_flag("from_logits", from_logits)
    truth = pad_ground_truth(gt_boxes, gt_labels, gt_centers, pred_boxes=pred_boxes)
    radius = contract.radius_or_default(center_radius, candidates)
    options = box_format, from_logits, candidates, radius, topk, iou_weight, cls_weight
    return solve(Problem._make((pred_boxes, pred_cls, pred_obj, anchors, *truth, *options)))


def solve(problem: Problem) -> Assignment:
    def solve_image(image: Problem) -> Assignment:
        return assignment_of(image, *match(*score_pairs(image, torch.float32))[:2])

    return solve_each_image(problem, contract.allocate(problem), solve_image)


class Pairs(NamedTuple):
    cost: Tensor  # [G, A], infinite unless the pair is eligible
    iou: Tensor  # [G, A]
    preferred: Tensor  # [G, A], and eligible
    k: Tensor  # [G]


def score_pairs(image: Problem, cost_dtype: torch.dtype) -> Pairs:
    labels = image.gt_labels.long()
    corners, centers = ground_truth(image)
    in_box, in_center = masks(image.anchors, corners, centers, image.center_radius)
    candidate, preferred = (
        (in_center,) * 2 if image.candidates == "center" else (in_box | in_center, in_box & in_center)
    )

    usable, iou = pooled_iou(corners, image.pred_boxes, candidate.any(0), image.box_format)

    log_p = log_class_scores(image, cost_dtype)  # [A, C]
    hit, miss = (-log_p).clamp(max=100), (-torch.log1p(-log_p.exp())).clamp(max=100)
    # The BCE against a one-hot label: every class is a miss, except the label.
    class_cost = iou.new_zeros(iou.shape, dtype=cost_dtype)
    class_cost[labels >= 0] = (miss.sum(-1, keepdim=True) - miss + hit).T[labels[labels >= 0]]
    cost = image.cls_weight * class_cost - image.iou_weight * torch.log(iou.to(cost_dtype) + 1e-8)

    eligible = usable & ~cost.isnan() & (candidate | (iou > 0))
    return Pairs(cost.where(eligible, torch.inf), iou, preferred & eligible, dynamic_k(iou, image.topk))


def log_class_scores(image: Problem, dtype: torch.dtype) -> Tensor:
    def log_probability(scores: Tensor) -> Tensor:
        scores = scores.float().to(dtype)
        return logsigmoid(scores) if image.from_logits else scores.clamp(0, 1).log()

    if image.pred_obj is None:
        return log_probability(image.pred_cls)
    return (log_probability(image.pred_cls) + log_probability(image.pred_obj.reshape(-1, 1))) / 2
