from typing import Any

import torch
from torch import Tensor

from fastdet.backends import launcher
from fastdet.contract import focal as contract
from fastdet.contract.common import check_shape, check_tensors
from fastdet.ops.library import Gradient, needs_twins_gradient, register, under_forward_mode
from fastdet.reference import focal as reference


def focal_sums(
    pred_cls: Tensor,  # [B, A, C], logits
    labels: Tensor,  # [B, A], negative for the background
    quality: Tensor | None,  # [B, A]
    hit_weight: float,
    miss_weight: float,
    gamma: float,
) -> Tensor:  # [B, A] float32
    """Add up each anchor's focal losses. With `quality`, a label's is the varifocal loss, and has no other weight."""
    arguments = pred_cls, labels.detach(), None if quality is None else quality.detach(), hit_weight, miss_weight, gamma
    losses: Tensor = reference.focal_sums(*arguments).float() if under_forward_mode() else _op(*arguments)
    return losses


def _allocate(pred_cls: Tensor, labels: Tensor, quality: Tensor | None, *options: float) -> Tensor:
    contract.check(pred_cls, labels, quality, options[-1])
    return pred_cls.new_empty(labels.shape, dtype=torch.float32)


def _run(pred_cls: Tensor, *others: Any) -> Tensor:
    if not (launch := launcher(pred_cls.device, "focal_loss")):
        return reference.focal_sums(pred_cls, *others).float()
    launch(pred_cls, *others, losses := _allocate(pred_cls, *others))
    return losses


def _allocate_gradient(
    upstream: Tensor, pred_cls: Tensor, labels: Tensor, quality: Tensor | None, *options: float
) -> Tensor:
    contract.check(pred_cls, labels, quality, options[-1])
    check_tensors(pred_cls=pred_cls, upstream=upstream)
    check_shape("upstream", upstream, labels.shape, "the gradient of focal_loss's result")
    return pred_cls.new_empty(pred_cls.shape, dtype=torch.float32)


def _run_gradient(upstream: Tensor, *arguments: Any) -> Tensor:
    if not (launch := launcher(upstream.device, "focal_loss_backward")):
        raise NotImplementedError(f"focal_loss_backward has no kernel for {upstream.device}; call backward()")
    launch(*arguments, upstream, gradient := _allocate_gradient(upstream, *arguments))
    return gradient


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    pred_cls, others = ctx.saved_tensors[0], (*ctx.saved_tensors[1:], *ctx.options)
    if needs_twins_gradient(upstream):
        (gradient,) = torch.func.vjp(lambda x: reference.focal_sums(x, *others).float(), pred_cls)[1](upstream)
    else:
        gradient = _gradient_op(upstream, pred_cls, *others).to(pred_cls.dtype)
    return gradient, *(None for _ in others)


_ARGUMENTS = "Tensor pred_cls, Tensor labels, Tensor? quality, float hit_weight, float miss_weight, float gamma"
_op = register(f"focal_loss({_ARGUMENTS}) -> Tensor", run=_run, fake=_allocate, gradient=Gradient(_backward, _save))
_gradient_op = register(
    f"focal_loss_backward(Tensor upstream, {_ARGUMENTS}) -> Tensor", run=_run_gradient, fake=_allocate_gradient
)
