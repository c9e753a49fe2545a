from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from fastdet.contract import task_aligned as contract
from fastdet.contract.assignment import PerImage, pad_ground_truth
from fastdet.contract.common import check_flag
from fastdet.contract.task_aligned import AlignedAssignment, Problem
from fastdet.reference.assignment import (
    assignment_of,
    ground_truth,
    highest_box,
    index_of,
    label_scores,
    solve_each_image,
)
from fastdet.reference.candidates import masks
from fastdet.reference.dynamic_k import cheapest
from fastdet.reference.iou import box_iou, to_corners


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
    """See `fastdet.task_aligned_assign`."""
    check_flag("from_logits", from_logits)
    truth = pad_ground_truth(gt_boxes, gt_labels, pred_boxes=pred_boxes)[:2]
    options = box_format, from_logits, topk, alpha, beta, min_size, final_topk
    return solve(Problem._make((pred_boxes, pred_cls, anchors, *truth, *options)))


def solve(problem: Problem) -> AlignedAssignment:
    return solve_each_image(problem, contract.allocate(problem), _solve_image)


class Pairs(NamedTuple):
    in_reach: Tensor  # [G, A], and usable
    overlap: Tensor  # [G, A]
    score_loss: Tensor  # [G, A], -log of the label's score


def score_pairs(image: Problem, dtype: torch.dtype) -> Pairs:
    corners, centers = ground_truth(image)
    half_size = (corners[:, 2:] - corners[:, :2]).clamp(min=image.min_size) / 2
    in_reach, _ = masks(image.anchors, torch.cat([centers - half_size, centers + half_size], -1), centers, 0)
    predictions = to_corners(image.pred_boxes.float(), image.box_format)
    overlap = box_iou(corners, predictions, kind="ciou").nan_to_num(0, 0, 0).clamp(min=0)
    scores = label_scores(image).to(dtype)
    score_loss = -(logsigmoid(scores) if image.from_logits else scores.clamp(0, 1).log())
    return Pairs(in_reach & predictions.isfinite().all(-1), overlap.to(dtype), score_loss)


def pair_cost(image: Problem, pairs: Pairs) -> Tensor:
    """Give -log of the metric, which cannot underflow; infinite unless the pair is eligible."""
    cost = torch.zeros_like(pairs.overlap)
    for exponent, loss in (image.alpha, pairs.score_loss), (image.beta, -pairs.overlap.log()):
        if exponent > 0:  # anything to the power of 0 is 1
            cost = cost + exponent * loss
    return cost.where(pairs.in_reach & ~cost.isnan(), torch.inf)


def _solve_image(image: Problem) -> AlignedAssignment:
    pairs = score_pairs(image, torch.float32)
    cost = pair_cost(image, pairs)
    taken = cheapest(cost, image.topk)
    won = torch.where(taken.sum(0) > 1, highest_box(pairs.overlap, pairs.in_reach), taken)
    if image.final_topk is not None:
        won &= cheapest(cost.clamp(max=torch.finfo(cost.dtype).max).where(won, torch.inf), image.final_topk)
    return scored(image, won, cost, pairs.overlap)


def scored(image: Problem, won: Tensor, cost: Tensor, overlap: Tensor) -> AlignedAssignment:
    """Scale each box's metrics so that its best anchor's target is its highest overlap."""
    metric, overlap = (-cost).exp().where(won, 0), overlap.where(won, 0)
    most_metric, most_overlap = (pad(values, (1, 0)).amax(-1, keepdim=True) for values in (metric, overlap))
    score = (metric * (most_overlap / (most_metric + 1e-9))).sum(0)
    return AlignedAssignment(*assignment_of(image, index_of(won), overlap.sum(0)), score)
