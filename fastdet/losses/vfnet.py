from torch import Tensor

from fastdet.contract.assignment import PerImage
from fastdet.contract.common import check_shape
from fastdet.losses.atss import assign_squares
from fastdet.losses.focal import varifocal_loss
from fastdet.losses.positives import mean_over_ranks, only
from fastdet.losses.pyramid import (
    DenseLoss,
    Size,
    around,
    checked_truth,
    distances_to,
    grid_for,
    overlap,
    sum_over,
)


def decode_vfnet(distances: Tensor, size: Size) -> Tensor:
    return around(grid_for(distances, size, offset=0), distances.float())


def vfnet_loss(
    refined: Tensor,  # [B, A, 4], pixels to the left, top, right and bottom
    pred_cls: Tensor,  # [B, A, C], logits
    first: Tensor,  # [B, A, 4], the same before refinement
    size: Size,
    gt_boxes: PerImage,  # [B, G, 4] xyxy, or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    average_over_ranks: bool = False,
) -> DenseLoss:
    """Assign by ATSS. A positive's class learns its refined box's IoU, and each GIoU loss is weighted by its own."""
    check_shape("first", first, refined.shape, "one box for each of refined")
    points = grid_for(refined, size, offset=0)
    matched = assign_squares(points, size, checked_truth(refined, pred_cls, points, gt_boxes, gt_labels))
    positive, target = matched.foreground, distances_to(points, matched.boxes)

    def iou_and_loss(distances: Tensor) -> tuple[Tensor, Tensor]:
        distances = only(positive, distances)
        iou = overlap(distances.detach(), target, "iou").clamp(min=1e-6)
        return iou, sum_over(positive, iou * (1 - overlap(distances, target, "giou")))

    (first_iou, first_loss), (iou, refined_loss) = iou_and_loss(first), iou_and_loss(refined)
    count, first_weight, weight = mean_over_ranks(
        positive.sum(), sum_over(positive, first_iou), sum_over(positive, iou), wanted=average_over_ranks
    ).clamp(min=1)
    return DenseLoss.of(
        matched.gt_index,
        cls=varifocal_loss(pred_cls, matched.labels, iou).sum() / count,
        box=1.5 * first_loss / first_weight,
        refined=2 * refined_loss / weight,
    )
