import torch
from torch import Tensor

from fastdet.contract.assignment import PerImage
from fastdet.contract.max_iou import IouAssignment
from fastdet.losses.deltas import cell_anchors, decode_deltas, encode_deltas
from fastdet.losses.focal import focal_loss
from fastdet.losses.positives import only
from fastdet.losses.pyramid import STRIDES, DenseLoss, Size, check_regression, checked_truth, sum_over
from fastdet.ops.max_iou import max_iou_assign

ANCHORS_A_CELL = 9


def retinanet_anchors(size: Size, device: torch.device | str | None = None) -> Tensor:  # [A, 4] xyxy
    """In each cell, three aspect ratios, each at three sizes from four strides up."""
    return cell_anchors(size, STRIDES, tuple(4 * 2 ** (step / 3) for step in range(3)), device)


def _anchors_for(pred_reg: Tensor, size: Size) -> Tensor:
    check_regression(pred_reg, anchors := retinanet_anchors(size, pred_reg.device))
    return anchors


def decode_retinanet(pred_reg: Tensor, size: Size) -> Tensor:
    return decode_deltas(pred_reg, _anchors_for(pred_reg, size))


def match_anchors(
    pred_reg: Tensor, pred_cls: Tensor, size: Size, gt_boxes: PerImage, gt_labels: PerImage
) -> tuple[IouAssignment, Tensor]:
    """Assign by IoU, and give the error of the regression, [B, A, 4], which means nothing off the positives."""
    anchors = _anchors_for(pred_reg, size)
    truth = checked_truth(pred_reg, pred_cls, anchors, gt_boxes, gt_labels)
    matched = max_iou_assign(anchors, *truth)
    return matched, only(matched.foreground, pred_reg) - encode_deltas(truth.boxes_at(matched.gt_index), anchors)


def retinanet_loss(
    pred_reg: Tensor,  # [B, A, 4], raw; nine anchors a cell
    pred_cls: Tensor,  # [B, A, C], logits
    size: Size,
    gt_boxes: PerImage,  # [B, G, 4] xyxy, or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
) -> DenseLoss:
    """Give the focal loss, and the L1 loss of the positives' offsets. An image counts as at least one positive."""
    matched, error = match_anchors(pred_reg, pred_cls, size, gt_boxes, gt_labels)
    count = matched.foreground.sum(1).clamp(min=1).sum()
    return DenseLoss.of(
        matched.gt_index,
        cls=sum_over(~matched.ignored, focal_loss(pred_cls, matched.labels)) / count,
        box=sum_over(matched.foreground[..., None], error.abs()) / count,
    )
