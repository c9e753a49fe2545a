"""The gradient harmonising mechanism: an example's weight is the inverse of how many share its gradient's norm."""

import torch
from torch import Tensor

from fastdet.contract.assignment import PerImage
from fastdet.contract.common import check_mask, shape_text
from fastdet.contract.focal import check
from fastdet.losses.focal import summed_bce
from fastdet.losses.positives import only
from fastdet.losses.pyramid import DenseLoss, Size, level_sizes
from fastdet.losses.retinanet import ANCHORS_A_CELL, match_anchors
from fastdet.reference.assignment import check_labels


def ghm_c_loss(
    pred_cls: Tensor,  # [B, A, C], logits
    labels: Tensor,  # [B, A], negative for the background
    counted: Tensor,  # [B, A] bool
    bin_counts: Tensor,  # [bins], zeros at first; this call updates it
    *,
    momentum: float = 0.75,
) -> Tensor:
    """Give the harmonised BCE over the counted anchors' classes."""
    check(pred_cls, labels, None, 0)
    check_mask("counted", counted, labels.shape, labels, "one flag for each of labels")
    check_labels(labels, pred_cls, waits=False)
    is_label = labels[..., None] == torch.arange(pred_cls.shape[-1], device=labels.device)
    against = only(counted, pred_cls) * (1 - 2 * is_label.char())  # the higher, the more wrong
    each = against.flatten(-2)
    losses = summed_bce(each[..., None], each.new_full((), -1).expand_as(each)).view_as(against)
    return _harmonised(losses, against.detach().sigmoid(), counted, bin_counts, momentum)


def ghm_r_loss(
    error: Tensor,  # [B, A, K], the regression minus its target
    counted: Tensor,  # [B, A] bool
    bin_counts: Tensor,  # [bins], zeros at first; this call updates it
    *,
    momentum: float = 0.7,
    mu: float = 0.02,
) -> Tensor:
    """Give the harmonised authentic smooth L1 loss, sqrt(error² + mu²) - mu."""
    check_mask("counted", counted, error.shape[:-1], error, "one flag for each row of error")
    if not mu > 0:
        raise ValueError(f"mu is {mu} but must be above 0")
    error = only(counted, error)
    root = (error.square() + mu**2).sqrt()
    return _harmonised(root - mu, (error / root).detach().abs(), counted, bin_counts, momentum)


def _harmonised(losses: Tensor, norms: Tensor, counted: Tensor, bin_counts: Tensor, momentum: float) -> Tensor:
    if not 0 <= momentum < 1:
        raise ValueError(f"momentum is {momentum} but must be from 0 to below 1")
    if bin_counts.dim() != 1 or not len(bin_counts) or bin_counts.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"bin_counts is {bin_counts.dtype} of shape {shape_text(bin_counts)}; pass torch.zeros(bins)")
    bins = len(bin_counts)
    index = norms.mul_(bins).nan_to_num_(0).clamp_(max=bins - 1).long()
    index = index.masked_fill_(~counted[..., None], bins).flatten(0, -2)  # a spare bin
    by_column = index.new_zeros(bins + 1, index.shape[1])  # which keeps a GPU's atomics apart
    counts = by_column.scatter_add_(0, index, index.new_ones(()).expand_as(index)).sum(1)[:-1]
    occupied = counts > 0
    bin_counts.copy_(bin_counts.where(~occupied, momentum * bin_counts + (1 - momentum) * counts))
    weights = torch.cat([(1 / (bin_counts * occupied.sum())).where(occupied, 0), bin_counts.new_zeros(1)]).float()
    return (losses.flatten() * weights.index_select(0, index.flatten())).sum()


def ghm_loss(
    pred_reg: Tensor,  # [B, A, 4], raw; RetinaNet's anchors
    pred_cls: Tensor,  # [B, A, C], logits
    size: Size,
    gt_boxes: PerImage,  # [B, G, 4] xyxy, or a list of [Gi, 4]
    gt_labels: PerImage,  # [B, G], or a list of [Gi]; a negative label pads
    *,
    class_counts: Tensor,  # [30], and
    box_counts: Tensor,  # [10]: zeros at first, to be kept with the model
) -> DenseLoss:
    """Give GHM-C and GHM-R on RetinaNet's assignment. Each level is harmonised by itself, as in MMDetection."""
    matched, error = match_anchors(pred_reg, pred_cls, size, gt_boxes, gt_labels)

    def by_level(*tensors: Tensor) -> "zip[tuple[Tensor, ...]]":
        return zip(*(tensor.split(level_sizes(size, ANCHORS_A_CELL), 1) for tensor in tensors), strict=True)

    classes = [
        ghm_c_loss(x, labels, counted, class_counts)
        for x, labels, counted in by_level(pred_cls, matched.labels, ~matched.ignored)
    ]
    boxes = [ghm_r_loss(own, counted, box_counts) for own, counted in by_level(error, matched.foreground)]
    return DenseLoss.of(matched.gt_index, cls=torch.stack(classes).sum(), box=10 * torch.stack(boxes).sum())
