import functools
import math
from typing import Any

import torch
from torch import Tensor

from fastdet import reference
from fastdet.backends import launcher
from fastdet.contract import iou as contract
from fastdet.contract.common import BOX_FORMATS, check_shape, check_tensors, working_dtype
from fastdet.contract.iou import IOU_KINDS
from fastdet.ops.library import Gradient, needs_twins_gradient, register, under_forward_mode


def box_iou(
    boxes1: Tensor,  # [..., N, 4]
    boxes2: Tensor,  # [..., M, 4]
    *,
    kind: str = "iou",
    aligned: bool = False,
    box_format: str = "xyxy",
) -> Tensor:  # [..., N, M]; aligned: [..., N]
    """Score the overlap of every pair of boxes, or with `aligned`, of each box and its counterpart.

    `kind` is "iou", "giou", "diou", "ciou" or "iof" (intersection over the first box). Batch dimensions
    broadcast. Sides are clamped at 0, and 0/0 is 0. A pair with a non-finite coordinate scores NaN and adds
    nothing to the gradients. The result is float32, or float64 if either input is.
    """
    if under_forward_mode():
        return reference.box_iou(boxes1, boxes2, kind=kind, aligned=aligned, box_format=box_format)
    scores: Tensor = _op(boxes1, boxes2, kind, aligned, box_format)
    return scores


def _allocate(boxes1: Tensor, boxes2: Tensor, kind: str, aligned: bool, box_format: str) -> Tensor:
    shape = contract.check(boxes1, boxes2, kind, aligned, box_format)
    return boxes1.new_empty(*shape, dtype=working_dtype(boxes1, boxes2))


def _flat(tensor: Tensor, batch: tuple[int, ...], kept: int = 2) -> Tensor:
    """The kernels take one batch dimension."""
    sizes = tensor.shape[-kept:]
    return tensor.expand(*batch, *sizes).reshape(math.prod(batch), *sizes)


def _run(boxes1: Tensor, boxes2: Tensor, kind: str, aligned: bool, box_format: str) -> Tensor:
    if not (launch := launcher(boxes1.device, "box_iou")):
        return reference.box_iou(boxes1, boxes2, kind=kind, aligned=aligned, box_format=box_format).contiguous()
    scores = _allocate(boxes1, boxes2, kind, aligned, box_format)
    if batch := scores.shape[: -1 if aligned else -2]:
        boxes1, boxes2 = _flat(boxes1, batch), _flat(boxes2, batch)
    launch(boxes1, boxes2, IOU_KINDS[kind], aligned, BOX_FORMATS[box_format], scores.dtype is torch.float64, scores)
    return scores


def _allocate_gradient(
    upstream: Tensor, boxes1: Tensor, boxes2: Tensor, kind: str, aligned: bool, box_format: str, of_first: bool
) -> Tensor:
    shape = contract.check(boxes1, boxes2, kind, aligned, box_format)
    check_tensors(boxes1=boxes1, upstream=upstream)
    check_shape("upstream", upstream, shape, "the gradient of box_iou's result")
    own = boxes1 if of_first else boxes2
    return own.new_empty((*shape[: -1 if aligned else -2], *own.shape[-2:]), dtype=working_dtype(boxes1, boxes2))


def _run_gradient(
    upstream: Tensor, boxes1: Tensor, boxes2: Tensor, kind: str, aligned: bool, box_format: str, of_first: bool
) -> Tensor:
    gradient = _allocate_gradient(upstream, boxes1, boxes2, kind, aligned, box_format, of_first)
    if not (launch := launcher(boxes1.device, "box_iou_backward")):
        raise NotImplementedError(f"box_iou_backward has no kernel for {boxes1.device}; call box_iou's backward()")
    if batch := gradient.shape[:-2]:
        boxes1, boxes2, upstream = _flat(boxes1, batch), _flat(boxes2, batch), _flat(upstream, batch, 2 - aligned)
    options = IOU_KINDS[kind], aligned, BOX_FORMATS[box_format], gradient.dtype is torch.float64
    launch(boxes1, boxes2, *options, upstream, of_first, gradient)
    return gradient


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    boxes1, boxes2 = ctx.saved_tensors
    kind, aligned, box_format = ctx.options
    wanted = ctx.needs_input_grad[:2]
    if needs_twins_gradient(upstream):
        twin = functools.partial(reference.box_iou, kind=kind, aligned=aligned, box_format=box_format)
        gradients = torch.func.vjp(twin, boxes1.to(upstream.dtype), boxes2.to(upstream.dtype))[1](upstream)
    else:
        gradients = [
            _gradient_op(upstream, boxes1, boxes2, kind, aligned, box_format, side == 0) if wanted[side] else None
            for side in range(2)
        ]
    first, second = (
        gradient.sum_to_size(boxes.shape).to(boxes.dtype) if needed else None
        for gradient, boxes, needed in zip(gradients, (boxes1, boxes2), wanted, strict=True)
    )
    return first, second, None, None, None


_op = register(
    "box_iou(Tensor boxes1, Tensor boxes2, str kind, bool aligned, str box_format) -> Tensor",
    run=_run,
    fake=_allocate,
    gradient=Gradient(_backward, _save),
)
_gradient_op = register(
    "box_iou_backward(Tensor upstream, Tensor boxes1, Tensor boxes2, str kind, bool aligned, str box_format, "
    "bool of_first) -> Tensor",
    run=_run_gradient,
    fake=_allocate_gradient,
)
