"""Optimal transport needs every pair, so this op is PyTorch over the others, on a G x A matrix."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.contract import ota as contract
from fastdet.contract.assignment import Assignment, PerImage, pad_ground_truth
from fastdet.contract.common import widest_dtype
from fastdet.contract.ota import ALPHA, GAMMA, LEAST_IOU
from fastdet.ops.candidates import candidate_masks
from fastdet.ops.iou import box_iou
from fastdet.reference.assignment import check_labels
from fastdet.reference.focal import miss


@torch.no_grad()
def ota_assign(
    pred_boxes: Tensor,  # [B, A, 4], decoded
    pred_cls: Tensor,  # [B, A, C], logits
    anchors: Tensor,  # [A, 3] as x, y, stride; or [A, 4] as x, y, stride_x, stride_y
    gt_boxes: PerImage,  # [B, G, 4], or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    box_format: str = "xyxy",
    center_radius: float = 2.5,
    topk: int = 20,
    iou_weight: float = 1.5,
    epsilon: float = 0.1,
    iterations: int = 50,
) -> Assignment:
    """Assign by optimal transport (OTA): each box supplies k labels, and the background the rest.

    Sinkhorn's iterations find the plan, smoothed by `epsilon`. docs/assigners.md gives the exact rules.
    """
    tensors = pred_boxes, pred_cls, anchors, *pad_ground_truth(gt_boxes, gt_labels, pred_boxes=pred_boxes)[:2]
    contract.check(tensors, box_format, center_radius, topk, iou_weight, epsilon, iterations)
    check_labels(tensors[4], pred_cls, waits=False)
    # The added last row is the background's.
    boxes, labels = pad(tensors[3].float(), (0, 0, 0, 1)), pad(tensors[4].long(), (0, 1), value=-1)
    in_box, in_center = candidate_masks(anchors, boxes, center_radius=center_radius, box_format=box_format)
    iou = box_iou(boxes, pred_boxes.float(), box_format=box_format)
    scores = pred_cls if pred_cls.shape[-1] else pad(pred_cls, (0, 1))
    logits = scores.mT.gather(-2, labels.clamp(min=0)[..., None].expand_as(iou)).float()
    has_inside = (in_box & in_center).any(-1, keepdim=True)
    allowed = in_center & (in_box | ~has_inside) & (labels >= 0)[..., None] & (iou + logits).isfinite()

    gt_index = labels.new_full(pred_boxes.shape[:-1], -1)
    if len(anchors):
        logits, iou = logits.where(allowed, 0), iou.where(allowed, 0)
        k = iou.topk(min(topk, len(anchors))).values.sum(-1, dtype=widest_dtype(iou.device)).floor().clamp(min=1)
        class_cost = ALPHA * miss(-logits, GAMMA) - (1 - ALPHA) * miss(logits, GAMMA)  # over the background's
        cost = (class_cost - iou_weight * iou.clamp(min=LEAST_IOU).log()).where(allowed, torch.inf)
        gt_index = _transport(cost / -epsilon, k * allowed.any(-1), iterations).to(iou.device)

    foreground, row = gt_index >= 0, gt_index % labels.shape[-1]
    listed = (~foreground).byte().argsort(stable=True)[..., : len(anchors) * tensors[4].shape[-1]]
    return Assignment(
        gt_index,
        labels.gather(-1, row),
        iou.gather(-2, row[..., None, :]).squeeze(-2).where(foreground, 0),
        foreground,
        boxes.gather(-2, row[..., None].expand(*row.shape, 4)),
        foreground.sum(-1),
        listed.where(foreground.gather(-1, listed), -1),
    )


def _transport(log_kernel: Tensor, supply: Tensor, iterations: int) -> Tensor:  # [B, G + 1, A], [B, G + 1] -> [B, A]
    """In float64 the iterations need no logs, and are two products of a matrix and a vector."""
    if log_kernel.is_mps:  # which has no float64
        log_kernel, supply = log_kernel.cpu(), supply.cpu()
    log_kernel[..., -1, :] = 0
    supply[..., -1] = (log_kernel.shape[-1] - supply.sum(-1)).clamp(min=1)
    peak = log_kernel.amax(-1, keepdim=True).nan_to_num(neginf=0)
    kernel, supply = (log_kernel - peak).double().exp_(), supply.double()[..., None, :]
    row_scales, is_idle = peak.double().clamp(max=200).exp().mT, supply == 0
    for _ in range(iterations):
        column_scales = (row_scales @ kernel).reciprocal_()
        row_scales = (supply / (column_scales @ kernel.mT + is_idle)).clamp_(max=1e280)
    plan = kernel.mul_(column_scales)
    winner = plan.div_(plan.amax(-1, keepdim=True) + is_idle.mT).argmax(-2)  # the background is last, so it loses a tie
    return winner.where(winner < plan.shape[-2] - 1, -1)
