from collections.abc import Sequence

import torch
from torch import Tensor

from fastdet.contract import atss as contract
from fastdet.contract.assignment import Assignment, PerImage, pad_ground_truth
from fastdet.contract.atss import Problem
from fastdet.contract.common import widest_dtype
from fastdet.reference.assignment import (
    assignment_of,
    distances,
    ground_truth,
    highest_box,
    index_of,
    pooled_iou,
    solve_each_image,
)
from fastdet.reference.dynamic_k import cheapest
from fastdet.reference.iou import to_corners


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
    """See `fastdet.atss_assign`."""
    truth = pad_ground_truth(gt_boxes, gt_labels, anchor_boxes=anchor_boxes)[:2]
    return solve(Problem._make((anchor_boxes, *truth, valid, box_format, list(level_sizes), topk)))


def solve(problem: Problem) -> Assignment:
    return solve_each_image(problem, contract.allocate(problem), _solve_image)


def _solve_image(image: Problem) -> Assignment:
    corners, centers = ground_truth(image)
    usable, iou = pooled_iou(corners, image.anchor_boxes, image.valid, image.box_format)
    anchors = to_corners(image.anchor_boxes.float(), image.box_format)
    points = (anchors[:, :2] + anchors[:, 2:]) / 2
    distance = distances(points, centers).where(usable, torch.inf).nan_to_num(torch.inf, torch.inf)
    picked = torch.cat([cheapest(level, image.topk) for level in distance.split(image.level_sizes, -1)], -1)

    count, wide_iou = picked.sum(-1, keepdim=True), iou.to(widest_dtype(iou.device))
    mean = wide_iou.where(picked, 0).sum(-1, keepdim=True) / count
    variance = (wide_iou - mean).square().where(picked, 0).sum(-1, keepdim=True) / (count - 1)
    margins = torch.cat([points - corners[:, None, :2], corners[:, None, 2:] - points], -1)
    taken = picked & (iou >= (mean + variance.sqrt()).float()) & (margins > 0.01).all(-1)
    won = highest_box(iou, taken)
    return assignment_of(image, index_of(won), iou.where(won, 0).sum(0))
