"""The region proposal network's anchors, loss and proposals, from P2 to P6."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from fastdet.contract.max_iou import IouAssignment
from fastdet.losses.deltas import cell_anchors, clipped, decode_deltas, delta_loss
from fastdet.losses.positives import rows_at
from fastdet.losses.pyramid import Size, Truth, level_sizes, sum_over
from fastdet.losses.sampling import Random, choose
from fastdet.ops.max_iou import max_iou_assign
from fastdet.ops.postprocess import postprocess

STRIDES, ANCHORS_A_CELL = (4, 8, 16, 32, 64), 3
SAMPLED_ANCHORS = 256  # in an image, of which at most half are positive


def rpn_anchors(size: Size, device: torch.device) -> Tensor:  # [A, 4]
    return cell_anchors(size, STRIDES, (8,), device)


def match_anchors(anchors: Tensor, truth: Truth, within: Size | None) -> IouAssignment:
    """Anchors that reach the edge of an image of the size `within` are ignored."""
    valid = None
    if within:
        x1, y1, x2, y2 = anchors.unbind(1)
        valid = (x1.minimum(y1).minimum(within[1] - x2 - 1e-3).minimum(within[0] - y2 - 1e-3) >= 0)[None]
        valid = valid.expand(len(truth.boxes), -1)
    return max_iou_assign(anchors, *truth, positive_iou=0.7, negative_iou=0.3, low_quality_iou=0.3, valid=valid)


def rpn_losses(
    deltas: Tensor,  # [B, A, 4]
    logits: Tensor,  # [B, A]
    anchors: Tensor,
    truth: Truth,
    matched: IouAssignment,
    beta: float,
    random: Random,
) -> dict[str, Tensor]:
    places, filled = choose(matched.foreground, matched.ignored, SAMPLED_ANCHORS, SAMPLED_ANCHORS // 2, random)
    gt_index = matched.gt_index.gather(1, places).where(filled, -1)
    positive = gt_index >= 0
    count = (positive.sum(1).clamp(min=1) + (filled & ~positive).sum(1).clamp(min=1)).sum()
    misses = binary_cross_entropy_with_logits(logits.gather(1, places).float(), positive.float(), reduction="none")
    errors = delta_loss(rows_at(deltas, places), anchors[places], truth.boxes_at(gt_index), positive, beta)
    return {"rpn_cls": sum_over(filled, misses) / count, "rpn_box": errors.sum() / count}


@torch.no_grad()
def propose(deltas: Tensor, logits: Tensor, anchors: Tensor, size: Size, padded: Size, most: tuple[int, int]) -> Tensor:
    """Give [B, N, 4], best first and padded with NaN. `most` is for each level before NMS, and for the image after."""
    start, places, scores = 0, [], []
    for level, own in enumerate(logits.float().split(level_sizes(padded, ANCHORS_A_CELL, STRIDES), 1)):
        best, index = own.topk(min(most[0], own.shape[1]), sorted=False)
        # Each level is a class, since NMS is within levels.
        scores.append(best[..., None].where(torch.arange(len(STRIDES), device=own.device) == level, torch.nan))
        places.append(index + start)
        start += own.shape[1]
    chosen = torch.cat(places, 1)
    boxes = clipped(decode_deltas(rows_at(deltas, chosen), anchors[chosen]), size, drop_empty=True)
    found = postprocess(
        boxes, torch.cat(scores, 1), from_logits=True, score_threshold=0, iou_threshold=0.7, max_detections=most[1]
    )
    return found.boxes.where(found.labels[..., None] >= 0, torch.nan)
