"""Picking out and counting the positives, in tensors of a fixed size."""

import torch
from torch import Tensor


def rows_at(values: Tensor, places: Tensor) -> Tensor:  # [..., N, K], [..., S] -> [..., S, K]
    return values.gather(-2, places[..., None].expand(*places.shape, values.shape[-1]))


def only(positive: Tensor, predictions: Tensor) -> Tensor:  # [..., A], [..., A, K] -> [..., A, K] float32
    """Replace the others before any arithmetic. Masking a loss afterwards would not do: 0 times infinity is NaN."""
    return predictions.where(positive[..., None], 0).float()


def normalizer(num_positives: Tensor, average_over_ranks: bool) -> Tensor:
    return mean_over_ranks(num_positives.sum(), wanted=average_over_ranks)[0].clamp(min=1)


def mean_over_ranks(*scalars: Tensor, wanted: bool) -> Tensor:
    values = torch.stack([scalar.detach().float() for scalar in scalars])
    if wanted and torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.all_reduce(values)
        values = values / torch.distributed.get_world_size()
    return values
