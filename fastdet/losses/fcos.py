import math

from torch import Tensor
from torch.nn.functional import softplus

from fastdet.contract.assignment import PerImage
from fastdet.losses.focal import focal_loss
from fastdet.losses.positives import mean_over_ranks, only
from fastdet.losses.pyramid import (
    STRIDES,
    DenseLoss,
    Size,
    Truth,
    around,
    both,
    cell_numbers,
    centerness,
    checked_truth,
    distances_to,
    grid_for,
    log_iou_loss,
    overlap,
    smallest_box,
    sum_over,
)

CENTER_RADIUS = 1.5


def fcos_distances(pred_reg: Tensor, points: Tensor, improved: bool = True) -> Tensor:
    return pred_reg.float().clamp(min=0) * points[:, 2:] if improved else pred_reg.float().exp()


def decode_fcos(pred_reg: Tensor, size: Size, *, improved: bool = True) -> Tensor:
    points = grid_for(pred_reg, size)
    return around(points, fcos_distances(pred_reg, points, improved))


def quality_loss(pred_quality: Tensor, target: Tensor, positive: Tensor) -> Tensor:
    """The sum of the positives' BCEs."""
    logits = pred_quality.reshape(positive.shape).where(positive, 0).float()
    return sum_over(positive, softplus(logits) - logits * target)


def fcos_loss(
    pred_reg: Tensor,  # [B, A, 4], raw
    pred_cls: Tensor,  # [B, A, C], logits
    pred_centerness: Tensor,  # [B, A] or [B, A, 1], logits
    size: Size,
    gt_boxes: PerImage,  # [B, G, 4] xyxy, or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    improved: bool = True,
    average_over_ranks: bool = False,
) -> DenseLoss:
    """Give the focal, box and centre-ness losses.

    `improved` takes only the points near a box's centre, regresses in strides through a ReLU, and uses GIoU.
    Without it, every point inside counts, the regression is the log of pixels, and the loss is -log IoU.
    """
    points = grid_for(pred_reg, size)
    truth = checked_truth(pred_reg, pred_cls, points, gt_boxes, gt_labels, pred_centerness=pred_centerness)
    gt_index = _assign(truth, size, CENTER_RADIUS if improved else math.inf)
    positive, target = gt_index >= 0, distances_to(points, truth.boxes_at(gt_index))
    predicted, weight = fcos_distances(only(positive, pred_reg), points, improved), centerness(target)
    box = 1 - overlap(predicted, target, "giou") if improved else log_iou_loss(predicted, target)
    count, total_weight = mean_over_ranks(positive.sum(), sum_over(positive, weight), wanted=average_over_ranks)
    return DenseLoss.of(
        gt_index,
        cls=focal_loss(pred_cls, truth.labels_at(gt_index)).sum() / count.clamp(min=1),
        box=sum_over(positive, weight * box) / total_weight.clamp(min=1e-6),
        centerness=quality_loss(pred_centerness, weight, positive) / count.clamp(min=1),
    )


def _assign(truth: Truth, size: Size, radius: float) -> Tensor:
    """A point's farthest side must lie 4 to 8 strides away; the first and last levels take all beyond."""

    def eligible(stride: int, rows: int, columns: int, sides: Tensor) -> Tensor:
        least, most = 4 * stride * (stride > STRIDES[0]), 8 * stride if stride < STRIDES[-1] else math.inf

        def along(cells: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
            at, center = (cells + 0.5) * stride, (low + high) / 2
            farthest = (at - low).maximum(high - at)
            fits = (
                (at > low.maximum(center - radius * stride))
                & (at < high.minimum(center + radius * stride))
                & (farthest <= most)
            )
            return fits, fits & (farthest >= least)

        x, y = cell_numbers(rows, columns, sides.device)
        (fits_x, reaches_x), (fits_y, reaches_y) = along(x, sides[0], sides[2]), along(y, sides[1], sides[3])
        return both(reaches_x, fits_y) | both(fits_x, reaches_y)

    return smallest_box(truth, size, eligible)
