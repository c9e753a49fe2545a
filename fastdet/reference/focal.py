import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from fastdet.contract import focal as contract
from fastdet.contract.common import working_dtype
from fastdet.reference.assignment import check_labels


def focal_sums(
    pred_cls: Tensor, labels: Tensor, quality: Tensor | None, hit_weight: float, miss_weight: float, gamma: float
) -> Tensor:
    """See `fastdet.ops.focal.focal_sums`."""
    contract.check(pred_cls, labels, quality, gamma)
    check_labels(labels, pred_cls, waits=not torch.compiler.is_compiling())  # as the gradient, it may be traced
    x = pred_cls.to(working_dtype(pred_cls))
    is_label = labels[..., None] == torch.arange(x.shape[-1], device=x.device)
    if quality is None:
        hit = hit_weight * miss(-x.where(is_label, 0), gamma)
    else:
        target, own = quality.detach()[..., None].to(x.dtype), x.where(is_label, 0)
        hit, is_label = target * (softplus(own) - target * own), is_label & ~(target <= 0)
    return hit.where(is_label, miss_weight * miss(x, gamma)).sum(-1)


def miss(logits: Tensor, gamma: float) -> Tensor:
    """The focal loss against a target of 0, which is nothing for a logit of -inf."""
    logits = logits.clamp(min=-100)
    return (gamma * logsigmoid(logits)).exp() * softplus(logits)
