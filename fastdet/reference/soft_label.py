from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastdet.contract import soft_label as contract
from fastdet.contract.assignment import Assignment, PerImage, pad_ground_truth
from fastdet.contract.soft_label import Problem
from fastdet.reference.assignment import (
    assignment_of,
    distances,
    ground_truth,
    label_scores,
    pooled_iou,
    solve_each_image,
)
from fastdet.reference.candidates import masks
from fastdet.reference.dynamic_k import dynamic_k, match


def dynamic_soft_label_assign(
    pred_boxes: Tensor,  # [B, A, 4], decoded
    pred_cls: Tensor,  # [B, A, C], logits
    anchors: Tensor,  # [A, 3] as x, y, stride; or [A, 4]
    gt_boxes: PerImage,  # [B, G, 4], or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    box_format: str = "xyxy",
    gt_centers: PerImage | None = None,  # [B, G, 2], in place of the boxes' centres
    center_radius: float = 3.0,
    topk: int = 13,
    iou_weight: float = 3.0,
) -> Assignment:
    """See `fastdet.dynamic_soft_label_assign`."""
    truth = pad_ground_truth(gt_boxes, gt_labels, gt_centers, pred_boxes=pred_boxes)
    return solve(Problem._make((pred_boxes, pred_cls, anchors, *truth, box_format, center_radius, topk, iou_weight)))


def solve(problem: Problem) -> Assignment:
    return solve_each_image(problem, contract.allocate(problem), _solve_image)


class Pairs(NamedTuple):
    cost: Tensor  # [G, A], infinite unless the pair is eligible
    iou: Tensor  # [G, A]
    miss_sum: Tensor  # [A], the class cost of the background
    prior: Tensor  # [G, A], the cost of the distance


def score_pairs(image: Problem, dtype: torch.dtype) -> Pairs:
    corners, centers = ground_truth(image)
    in_box, _ = masks(image.anchors, corners, centers, 0)
    usable, iou = pooled_iou(corners, image.pred_boxes, in_box.any(0), image.box_format)

    def miss(logits: Tensor) -> Tensor:
        return softplus(logits) * logits.sigmoid().square()

    # The quality focal loss over all classes: each has a target of 0, except the label.
    miss_sum, logits = miss(image.pred_cls.float().to(dtype)).sum(-1), label_scores(image).to(dtype)
    hit = (softplus(logits) - iou * logits) * (iou - logits.sigmoid()).square()
    strides = distances(image.anchors[:, :2].float(), centers) / image.anchors[:, 2].float().clamp(min=0).abs()
    prior = 10 ** (strides.to(dtype) - image.center_radius)
    cost = miss_sum - miss(logits) + hit - image.iou_weight * torch.log(iou.to(dtype) + 1e-7) + prior
    return Pairs(cost.where(usable & cost.float().isfinite(), torch.inf), iou, miss_sum, prior)


def _solve_image(image: Problem) -> Assignment:
    cost, iou, *_ = score_pairs(image, torch.float32)
    return assignment_of(image, *match(cost, iou, cost < torch.inf, dynamic_k(iou, image.topk))[:2])
