from torch import Tensor

from fastdet.contract.assignment import Assignment, PerImage
from fastdet.losses.box import box_loss
from fastdet.losses.deltas import decode_deltas
from fastdet.losses.fcos import quality_loss
from fastdet.losses.focal import focal_loss
from fastdet.losses.positives import mean_over_ranks, only
from fastdet.losses.pyramid import (
    DenseLoss,
    Size,
    Truth,
    around,
    centerness,
    checked_truth,
    distances_to,
    grid_for,
    level_sizes,
    sum_over,
)
from fastdet.ops.atss import atss_assign

UNITS = 0.1, 0.2  # of the regression's shift and log ratio


def _squares(points: Tensor) -> Tensor:
    return around(points, 4 * points[:, 2:].expand(-1, 4))


def assign_squares(points: Tensor, size: Size, truth: Truth) -> Assignment:
    """ATSS on one square anchor of eight strides for each cell."""
    return atss_assign(_squares(points), *truth, level_sizes=level_sizes(size))


def decode_atss(pred_reg: Tensor, size: Size) -> Tensor:
    return decode_deltas(pred_reg, _squares(grid_for(pred_reg, size, offset=0)), *UNITS)


def atss_loss(
    pred_reg: Tensor,  # [B, A, 4], raw
    pred_cls: Tensor,  # [B, A, C], logits
    pred_centerness: Tensor,  # [B, A] or [B, A, 1], logits
    size: Size,
    gt_boxes: PerImage,  # [B, G, 4] xyxy, or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    average_over_ranks: bool = False,
) -> DenseLoss:
    """Give the focal, GIoU and centre-ness losses. An image counts as at least one positive."""
    points = grid_for(pred_reg, size, offset=0)
    matched = assign_squares(
        points, size, checked_truth(pred_reg, pred_cls, points, gt_boxes, gt_labels, pred_centerness=pred_centerness)
    )
    positive, weight = matched.foreground, centerness(distances_to(points, matched.boxes))
    box = box_loss(decode_deltas(only(positive, pred_reg), _squares(points), *UNITS), matched.boxes, kind="giou")
    count, total_weight = mean_over_ranks(
        matched.num_positives.clamp(min=1).sum(), sum_over(positive, weight), wanted=average_over_ranks
    )
    return DenseLoss.of(
        matched.gt_index,
        cls=focal_loss(pred_cls, matched.labels).sum() / count,
        box=2 * sum_over(positive, weight * box) / total_weight.clamp(min=1),
        centerness=quality_loss(pred_centerness, weight, positive) / count,
    )
