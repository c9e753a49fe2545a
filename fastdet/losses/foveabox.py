import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

from fastdet.contract.assignment import PerImage
from fastdet.losses.focal import focal_loss
from fastdet.losses.positives import only
from fastdet.losses.pyramid import (
    STRIDES,
    DenseLoss,
    Size,
    around,
    both,
    cell_numbers,
    checked_truth,
    distances_to,
    grid_for,
    smallest_box,
    sum_over,
)

SHRINK = 0.4  # the fovea's share of each side
SCALES = dict(zip(STRIDES, ((1, 64), (32, 128), (64, 256), (128, 512), (256, 2048)), strict=True))  # roots of areas
UNIT = 2  # of a distance, in strides


def decode_foveabox(pred_reg: Tensor, size: Size) -> Tensor:
    points = grid_for(pred_reg, size)
    return around(points, pred_reg.float().exp() * (UNIT * points[:, 2:]))


def foveabox_loss(
    pred_reg: Tensor,  # [B, A, 4], the logs of the distances to the left, top, right and bottom
    pred_cls: Tensor,  # [B, A, C], logits
    size: Size,
    gt_boxes: PerImage,  # [B, G, 4] xyxy, or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
) -> DenseLoss:
    """Give the focal and smooth L1 losses. A box's positives are its shrunk centre, on the levels for its scale."""
    points = grid_for(pred_reg, size)
    truth = checked_truth(pred_reg, pred_cls, points, gt_boxes, gt_labels)
    gt_index = smallest_box(truth, size, _in_fovea)
    positive, count = gt_index >= 0, (gt_index >= 0).sum()
    target = (distances_to(points, truth.boxes_at(gt_index)) / (UNIT * points[:, 2:])).clamp(1 / 16, 16).log()
    box = smooth_l1_loss(only(positive, pred_reg), target, reduction="none", beta=0.11)
    return DenseLoss.of(
        gt_index,
        cls=focal_loss(pred_cls, truth.labels_at(gt_index), alpha=0.4, gamma=1.5).sum() / (count + len(pred_cls)),
        box=sum_over(positive[..., None], box) / count.clamp(min=1),
    )


def _in_fovea(stride: int, rows: int, columns: int, sides: Tensor) -> Tensor:
    def along(cells: Tensor, low: Tensor, high: Tensor) -> Tensor:
        low, half = low / stride, (high - low) / (2 * stride)
        first, last = torch.ceil(low + (1 - SHRINK) * half - 0.5), torch.floor(low + (1 + SHRINK) * half - 0.5)
        return (cells >= first.clamp(0, cells.numel() - 1)) & (cells <= last.clamp(0, cells.numel() - 1))

    (x, y), (least, most) = cell_numbers(rows, columns, sides.device), SCALES[stride]
    scale = ((sides[2] - sides[0]) * (sides[3] - sides[1])).sqrt()
    return both((scale >= least) & (scale <= most) & along(x, sides[0], sides[2]), along(y, sides[1], sides[3]))
