"""Labels and targets, between the frameworks' conventions and fastdet's."""

import torch
from torch import Tensor

from fastdet.contract.common import MAX_COUNT


def soft_targets(
    labels: Tensor, scores: Tensor, classes: int, dtype: torch.dtype
) -> Tensor:  # [...], [...] -> [..., C]
    """Put each score at its label, and 0 elsewhere. `dtype` is widened to float32."""
    dtype = torch.promote_types(dtype, torch.float32)
    return scores.new_zeros(*labels.shape, classes, dtype=dtype).scatter_(
        -1, labels[..., None], scores[..., None].to(dtype)
    )


def never_padding(labels: Tensor) -> Tensor:
    """In the frameworks a negative label is a mistake. One past every class is refused as such, not passed over."""
    labels = labels.long()
    return labels.where(labels >= 0, MAX_COUNT)
