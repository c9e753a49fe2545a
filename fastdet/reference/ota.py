from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.contract import ota as contract
from fastdet.contract.assignment import Assignment, PerImage, empty_assignment, pad_ground_truth
from fastdet.contract.ota import ALPHA, GAMMA, LEAST_IOU
from fastdet.reference.assignment import assignment_of, ground_truth, label_scores, pooled_iou, solve_each_image
from fastdet.reference.candidates import masks
from fastdet.reference.focal import miss


class Problem(NamedTuple):
    pred_boxes: Tensor
    pred_cls: Tensor
    anchors: Tensor
    gt_boxes: Tensor
    gt_labels: Tensor
    box_format: str
    center_radius: float
    topk: int
    iou_weight: float
    epsilon: float
    iterations: int


def ota_assign(
    pred_boxes: Tensor,  # [B, A, 4]
    pred_cls: Tensor,  # [B, A, C]
    anchors: Tensor,  # [A, 3] or [A, 4]
    gt_boxes: PerImage,  # [B, G, 4]
    gt_labels: PerImage,  # [B, G]
    *,
    box_format: str = "xyxy",
    center_radius: float = 2.5,
    topk: int = 20,
    iou_weight: float = 1.5,
    epsilon: float = 0.1,
    iterations: int = 50,
) -> Assignment:
    """See `fastdet.ota_assign`."""
    tensors = pred_boxes, pred_cls, anchors, *pad_ground_truth(gt_boxes, gt_labels, pred_boxes=pred_boxes)[:2]
    options = box_format, center_radius, topk, iou_weight, epsilon, iterations
    contract.check(tensors, *options)
    result = empty_assignment(tensors[3], len(anchors), len(anchors))
    return solve_each_image(Problem._make((*tensors, *options)), result, _solve_image)


class Pairs(NamedTuple):
    cost: Tensor  # [G, A] float64, over the background's; infinite where the box may not take the anchor
    logits: Tensor  # [G, A] float64, of each box's label
    iou: Tensor  # [G, A]


def score_pairs(image: Problem) -> Pairs:
    corners, centers = ground_truth(image)
    in_box, in_center = masks(image.anchors, corners, centers, image.center_radius)
    usable, iou = pooled_iou(corners, image.pred_boxes, None, image.box_format)
    logits = label_scores(image).double()
    allowed = (in_center & (in_box | ~(in_box & in_center).any(-1, keepdim=True))) & usable & logits.isfinite()
    # Every row holds the anchor's loss as background, so only what the label changes is left.
    class_cost = ALPHA * miss(-logits, GAMMA) - (1 - ALPHA) * miss(logits, GAMMA)
    cost = class_cost - image.iou_weight * iou.double().clamp(min=LEAST_IOU).log()
    return Pairs(cost.where(allowed, torch.inf), logits, iou)


def scaled_log_plan(image: Problem, pairs: Pairs) -> Tensor:  # [G + 1, A]
    """Each row peaks at 0, or is -inf for a box that may take nothing. The last is the background's."""
    allowed, anchor_count = pairs.cost < torch.inf, len(image.anchors)
    scaled = pad(torch.full_like(pairs.cost, -torch.inf), (0, 0, 0, 1))
    (boxes,) = allowed.any(-1).nonzero().unbind(1)
    if not len(boxes):
        return scaled

    best_ious = pairs.iou.where(allowed, 0)[boxes].topk(min(image.topk, anchor_count)).values
    k = best_ious.double().sum(-1).floor().clamp(min=1)
    supply = torch.cat([k, (anchor_count - k.sum(0, keepdim=True)).clamp(min=1)])
    log_plan = pad(-pairs.cost[boxes] / image.epsilon, (0, 0, 0, 1))
    for _ in range(image.iterations):
        log_plan = log_plan.log_softmax(0).log_softmax(1) + supply.log()[:, None]
    scaled[pad(boxes, (0, 1), value=-1)] = log_plan - log_plan.amax(1, keepdim=True)
    return scaled


def _solve_image(image: Problem) -> Assignment:
    pairs = score_pairs(image)
    winner = scaled_log_plan(image, pairs).argmax(0)  # the background is last, so it loses a tie
    iou = pad(pairs.iou, (0, 0, 0, 1)).gather(0, winner[None])[0]
    return assignment_of(image, winner.where(winner < len(pairs.iou), -1), iou)
