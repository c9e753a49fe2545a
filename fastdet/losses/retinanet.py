import torch
from torch import Tensor

from fastdet.contract.assignment import PerImage
from fastdet.contract.max_iou import IouAssignment
from fastdet.losses.deltas import decode_deltas, encode_deltas
from fastdet.losses.focal import focal_loss
from fastdet.losses.pyramid import STRIDES, DenseLoss, Size, check_regression, checked_truth, only, sum_over
from fastdet.ops.max_iou import max_iou_assign
from fastdet.reference.anchors import anchor_grid

ANCHORS_A_CELL = 9


def retinanet_anchors(size: Size, device: torch.device | str | None = None) -> Tensor:  # [A, 4] xyxy
    """In each cell, three aspect ratios, each at three sizes from four strides up."""

    def constants(*values: float) -> Tensor:  # a copy from the host would wait for the device
        return torch.stack([torch.full((), value, dtype=torch.float32, device=device) for value in values])

    tall, scales = constants(0.5, 1, 2).sqrt()[:, None], constants(*(4 * 2 ** (step / 3) for step in range(3)))
    half = torch.stack([1 / tall * scales, tall * scales], -1).view(ANCHORS_A_CELL, 2) / 2
    cells = anchor_grid(size, STRIDES, offset=0, device=device)
    return (cells[:, :2].repeat(1, 2 * ANCHORS_A_CELL) + cells[:, 2:] * torch.cat([-half, half], 1).flatten()).view(
        -1, 4
    )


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
