"""Picking out and counting the positives, in tensors of a fixed size."""

import torch
from torch import Tensor


def at_positives(values: Tensor, positive_index: Tensor) -> Tensor:  # [B, A, K], [B, P] -> [B, P, K]
    """Gather the positives' rows, with zeros for the padding.

    Masking a loss afterwards would not do: 0 times the gradient of an infinite background row is NaN.
    """
    index = positive_index[..., None]
    return values.gather(-2, index.clamp(min=0).expand(*positive_index.shape, values.shape[-1])).where(index >= 0, 0)


def normalizer(num_positives: Tensor, average_over_ranks: bool) -> Tensor:
    return mean_over_ranks(num_positives.sum(), wanted=average_over_ranks)[0].clamp(min=1)


def mean_over_ranks(*scalars: Tensor, wanted: bool) -> Tensor:
    values = torch.stack([scalar.detach().float() for scalar in scalars])
    if wanted and torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.all_reduce(values)
        values = values / torch.distributed.get_world_size()
    return values
