"""Targets in the dense form that the frameworks' own losses take."""

import torch
from torch import Tensor


def soft_targets(
    labels: Tensor, scores: Tensor, classes: int, dtype: torch.dtype
) -> Tensor:  # [...], [...] -> [..., C]
    """Put each score at its label, and 0 elsewhere. `dtype` is widened to float32."""
    dtype = torch.promote_types(dtype, torch.float32)
    return scores.new_zeros(*labels.shape, classes, dtype=dtype).scatter_(
        -1, labels[..., None], scores[..., None].to(dtype)
    )
