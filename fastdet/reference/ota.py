from typing import NamedTuple

import torch
from torch import Tensor

from fastdet.contract import ota as contract
from fastdet.contract.assignment import Assignment, PerImage, empty_assignment, pad_ground_truth
from fastdet.contract.ota import ALPHA, GAMMA, LEAST_IOU
from fastdet.reference.assignment import assignment_of, ground_truth, label_scores, pooled_iou, solve_each_image
from fastdet.reference.candidates import masks
from fastdet.reference.focal import miss


class _Problem(NamedTuple):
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
    return solve_each_image(_Problem._make((*tensors, *options)), result, _solve_image)


def _solve_image(image: _Problem) -> Assignment:
    corners, centers = ground_truth(image)
    in_box, in_center = masks(image.anchors, corners, centers, image.center_radius)
    usable, iou = pooled_iou(corners, image.pred_boxes, None, image.box_format)
    logits = label_scores(image).double()
    allowed = (in_center & (in_box | ~(in_box & in_center).any(-1, keepdim=True))) & usable & logits.isfinite()
    (boxes,) = allowed.any(-1).nonzero().unbind(1)
    if not len(boxes):
        nothing = torch.full((len(image.anchors),), -1, device=iou.device)
        return assignment_of(image, nothing, iou.new_zeros(nothing.shape))

    # Every row holds the anchor's loss as background, so only what the label changes is left.
    class_cost = ALPHA * miss(-logits, GAMMA) - (1 - ALPHA) * miss(logits, GAMMA)
    cost = (class_cost - image.iou_weight * iou.double().clamp(min=LEAST_IOU).log()).where(allowed, torch.inf)[boxes]
    k = iou.where(allowed, 0).topk(min(image.topk, iou.shape[-1])).values.double().sum(-1).floor().clamp(min=1)[boxes]
    supply = torch.cat([k, (len(image.anchors) - k.sum(0, keepdim=True)).clamp(min=1)])
    log_plan = torch.cat([-cost / image.epsilon, torch.zeros_like(cost[:1])])
    for _ in range(image.iterations):
        log_plan = log_plan.log_softmax(0).log_softmax(1) + supply.log()[:, None]

    # Each row is scaled to a peak of 1. The background is last, so it loses a tie.
    winner = (log_plan - log_plan.amax(1, keepdim=True)).argmax(0)
    gt_index = torch.cat([boxes, boxes.new_full((1,), -1)])[winner]
    return assignment_of(image, gt_index, iou.gather(0, gt_index.clamp(min=0)[None])[0].where(gt_index >= 0, 0))
