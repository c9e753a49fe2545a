import torch
from torch import Tensor

from fastdet.contract.assignment import PerImage
from fastdet.losses.focal import focal_loss
from fastdet.losses.positives import only
from fastdet.losses.pyramid import (
    STRIDES,
    DenseLoss,
    Size,
    Truth,
    around,
    both,
    cell_numbers,
    checked_truth,
    distances_to,
    grid_for,
    level_sizes,
    log_iou_loss,
    smallest_box,
    sum_over,
)

CORE = 0.2  # its share of each side
LEAST_COVER = 0.01  # of a cell, by a core
UNIT = 4  # of a distance, in strides


def _distances(pred_reg: Tensor, points: Tensor, least: float) -> Tensor:
    return pred_reg.float().clamp(min=least) * (UNIT * points[:, 2:])


def decode_fsaf(pred_reg: Tensor, size: Size) -> Tensor:
    points = grid_for(pred_reg, size, offset=0)
    return around(points, _distances(pred_reg, points, 0))


def fsaf_loss(
    pred_reg: Tensor,  # [B, A, 4], raw distances to the left, top, right and bottom
    pred_cls: Tensor,  # [B, A, C], logits
    size: Size,
    gt_boxes: PerImage,  # [B, G, 4] xyxy, or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
) -> DenseLoss:
    """Give the anchor-free branch's focal and -log IoU losses. A box trains on the level where their mean is lowest.

    Wherever else its core touches a cell, its class is ignored.
    """
    points = grid_for(pred_reg, size, offset=0)
    truth = checked_truth(pred_reg, pred_cls, points, gt_boxes, gt_labels)
    gt_index, touching = _cores(truth, size, pred_cls.shape[-1])
    labels, candidate = truth.labels_at(gt_index), gt_index >= 0

    misses = focal_loss(pred_cls.add(touching, alpha=-1e6), torch.full_like(labels, -1))  # so low a logit costs nothing
    hits = focal_loss(pred_cls.gather(-1, labels.clamp(min=0)[..., None]), labels.clamp(max=0))
    predicted = _distances(only(candidate, pred_reg), points, 1e-4)
    box = log_iou_loss(predicted, distances_to(points, truth.boxes_at(gt_index)))

    positive = _on_best_level(gt_index, (misses + hits + box).detach(), size, truth.boxes.shape[1])
    count = positive.sum()
    count = count.where(count > 0, positive.numel())
    return DenseLoss.of(
        gt_index.where(positive, -1),
        cls=(misses.sum() + sum_over(positive, hits)) / count,
        box=sum_over(positive, box) / count,
    )


def _cores(truth: Truth, size: Size, classes: int) -> tuple[Tensor, Tensor]:
    """Give each cell's box, [B, A], and how many cores of each class touch it, [B, A, C]."""
    of_class, touching = (truth.labels[..., None] == torch.arange(classes, device=truth.labels.device)).float(), []

    def eligible(stride: int, rows: int, columns: int, sides: Tensor) -> Tensor:
        def along(cells: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
            at, center, half = cells * stride, (low + high) / 2, (high - low) / 2 * CORE
            covered = (center + half).minimum(at + stride / 2) - (center - half).maximum(at - stride / 2)
            return covered.clamp(min=0) / stride, (at > low) & (at < high)

        x, y = cell_numbers(rows, columns, sides.device)
        (share_x, inside_x), (share_y, inside_y) = along(x, sides[0], sides[2]), along(y, sides[1], sides[3])
        touching.append(touches := share_x * share_y > LEAST_COVER)
        return both(both(touches, inside_x), inside_y)

    gt_index = smallest_box(truth, size, eligible)
    cores = torch.cat([level.flatten(2) for level in touching], 2).byte().float().mT @ of_class
    is_shared = cores.gather(-1, truth.labels_at(gt_index).clamp(min=0)[..., None]).squeeze(-1) > 1
    return gt_index.where(~is_shared, -1), cores.float()


def _on_best_level(gt_index: Tensor, losses: Tensor, size: Size, boxes: int) -> Tensor:
    levels = torch.cat([gt_index.new_full((count,), level) for level, count in enumerate(level_sizes(size))])
    slot, shape = (gt_index + 1) * len(STRIDES) + levels, (len(gt_index), (boxes + 1) * len(STRIDES))
    # Whole numbers add up the same in any order, as a GPU's atomics need.
    whole = (losses.nan_to_num(1e6).clamp(max=1e6) * 2**20).long()
    sums, counts = (slot.new_zeros(shape).scatter_add_(1, slot, values) for values in (whole, torch.ones_like(slot)))
    best = (sums / counts).nan_to_num(torch.inf).view(shape[0], boxes + 1, len(STRIDES)).argmin(-1)
    return (gt_index >= 0) & (best.gather(1, gt_index + 1) == levels)
