from torch import Tensor

from fastdet.contract.common import check_fraction
from fastdet.ops.focal import focal_sums


def focal_loss(
    pred_cls: Tensor,  # [B, A, C], logits
    labels: Tensor,  # [B, A], negative for the background
    *,
    alpha: float = 0.25,
    gamma: float = 2.0,
) -> Tensor:  # [B, A] float32
    """Give each anchor's sigmoid focal loss, summed over its classes. No one-hot target is built."""
    check_fraction("alpha", alpha)
    return focal_sums(pred_cls, labels, None, alpha, 1 - alpha, gamma)


def varifocal_loss(
    pred_cls: Tensor,  # [B, A, C], logits
    labels: Tensor,  # [B, A], negative for the background
    quality: Tensor,  # [B, A], from 0 to 1; it gets no gradient
    *,
    alpha: float = 0.75,
    gamma: float = 2.0,
) -> Tensor:  # [B, A] float32
    """Like `focal_loss`, but a label learns its `quality`, by a BCE with that weight. `alpha` weighs the rest."""
    check_fraction("alpha", alpha)
    return focal_sums(pred_cls, labels, quality, 1.0, alpha, gamma)


def summed_bce(logits: Tensor, labels: Tensor) -> Tensor:  # [B, A, C], [B, A] -> [B, A]
    """Against one-hot labels. On a CPU, the focal kernel at a gamma of 0 is far faster than softplus."""
    return focal_sums(logits, labels, None, 1.0, 1.0, 0.0)
