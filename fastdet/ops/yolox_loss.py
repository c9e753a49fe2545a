"""YOLOX's decoding, and its losses for a given assignment. `fastdet.losses` has the public functions."""

from typing import Any

import torch
from torch import Tensor

from fastdet.backends import launcher
from fastdet.contract import yolox_loss as contract
from fastdet.contract.common import BOX_FORMATS, check_shape, check_tensors
from fastdet.contract.iou import IOU_KINDS
from fastdet.contract.yolox_loss import HeadOutputs, YoloxTargets
from fastdet.ops.library import Gradient, needs_twins_gradient, register, under_forward_mode
from fastdet.reference import yolox_loss as reference

_LOSSES = "total", "box", "obj", "cls", "l1"


def decode_yolox(
    pred_reg: Tensor,  # [B, A, 4]
    anchors: Tensor,  # [A, 3] or [A, 4], at the cells' centres
    *,
    box_format: str = "xyxy",
) -> Tensor:  # [B, A, 4] float32
    """Turn a YOLOX head's raw regression into boxes: centre = cell corner + xy · stride, size = exp(wh) · stride."""
    stays_portable = torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    if stays_portable or under_forward_mode():
        return reference.decode_yolox(pred_reg, anchors, box_format=box_format)
    boxes: Tensor = _decode_op(pred_reg, anchors, box_format)
    return boxes


def yolox_losses(outputs: HeadOutputs, targets: YoloxTargets, counts: Tensor) -> tuple[Tensor, ...]:
    """Give the total, box, objectness, class and L1 losses, and then what divides them: the sum of `counts`, or 1.

    All are float32 scalars. Only `outputs` get gradients, each in its own dtype.
    """
    if under_forward_mode():
        return reference.yolox_losses(outputs, targets, counts)
    return tuple(_loss_op(*outputs, *targets, counts))


def _allocate_boxes(pred_reg: Tensor, anchors: Tensor, box_format: str) -> Tensor:
    contract.check_decoding(pred_reg, anchors, box_format)
    return pred_reg.new_empty(pred_reg.shape, dtype=torch.float32)


def _decode(pred_reg: Tensor, anchors: Tensor, box_format: str) -> Tensor:
    if not (launch := launcher(pred_reg.device, "decode_yolox")):
        return reference.decode_yolox(pred_reg, anchors, box_format=box_format)
    boxes = _allocate_boxes(pred_reg, anchors, box_format)
    launch(pred_reg, anchors, BOX_FORMATS[box_format], boxes)
    return boxes


def _save_decoding(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.box_format = inputs[2]


def _decode_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    """The loss has no use for this gradient, so it has no kernel."""

    def decode(pred_reg: Tensor, anchors: Tensor) -> Tensor:
        return reference.decode_yolox(pred_reg, anchors, box_format=ctx.box_format)

    pull_back = torch.func.vjp(decode, *(tensor.float() for tensor in ctx.saved_tensors))[1]
    return *pull_back(upstream), None


def _unpack(arguments: tuple[Any, ...]) -> tuple[HeadOutputs, YoloxTargets, Tensor]:
    return HeadOutputs(*arguments[:4]), YoloxTargets(*arguments[4:-1]), arguments[-1]


def _term_fields(outputs: HeadOutputs, targets: YoloxTargets) -> tuple[Any, ...]:
    kind = targets.box_loss.removesuffix("_squared")
    box_loss = IOU_KINDS[kind], kind != targets.box_loss
    options = BOX_FORMATS[targets.box_format], *box_loss, targets.box_weight, targets.use_l1
    return *outputs.split(), *targets[:5], *options


def _allocate_losses(*arguments: Any) -> tuple[Tensor, ...]:
    outputs, targets, counts = _unpack(arguments)
    contract.check(outputs, targets, counts)
    # Not views of one tensor, which a caller could not change in place.
    return tuple(counts.new_empty((), dtype=torch.float32) for _ in (*_LOSSES, "normalizer"))


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    outputs, targets, counts = _unpack(arguments)
    if not (launch := launcher(counts.device, "yolox_loss")):
        return reference.yolox_losses(outputs, targets, counts)
    losses = _allocate_losses(*arguments)
    launch(*_term_fields(outputs, targets), counts, *losses)
    return losses


def _allocate_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """An absent output gets an empty gradient, since an op cannot return None."""
    upstream, (outputs, targets, normalizer) = arguments[: len(_LOSSES)], _unpack(arguments[len(_LOSSES) :])
    contract.check(outputs, targets, normalizer)
    scalars = dict(zip(("normalizer", *_LOSSES), (normalizer, *upstream), strict=True))
    check_tensors(**scalars)
    for name, scalar in scalars.items():
        if scalar is not None:
            check_shape(name, scalar, (), "the losses are scalars")

    def gradient_of(output: Tensor | None) -> Tensor:
        if output is None:
            return normalizer.new_empty(0)
        return torch.empty_like(output, dtype=output.dtype if output.is_floating_point() else torch.float32)

    return tuple(map(gradient_of, outputs))


def _run_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    upstream, (outputs, targets, normalizer) = arguments[: len(_LOSSES)], _unpack(arguments[len(_LOSSES) :])
    if not (launch := launcher(normalizer.device, "yolox_loss_backward")):
        raise NotImplementedError(f"yolox_loss_backward has no kernel for {normalizer.device}; call backward()")
    allocated = _allocate_gradients(*arguments)
    gradients = HeadOutputs(*_where_given(allocated, outputs))
    for gradient in gradients.reg, gradients.cls, gradients.decoded:  # the kernel writes only their positives
        if gradient is not None:
            gradient.zero_()
    launch(*_term_fields(outputs, targets), normalizer, *upstream, *gradients.split())
    return allocated


def _where_given(gradients: tuple[Tensor, ...], outputs: HeadOutputs) -> list[Tensor | None]:
    return [None if output is None else gradient for gradient, output in zip(gradients, outputs, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    outputs, targets, _ = _unpack(inputs)
    ctx.save_for_backward(*outputs, *targets[:5], output[-1])
    ctx.options = targets[5:]
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)  # a zero for each unused loss would be a launch


def _backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    *tensors, normalizer = ctx.saved_tensors
    outputs, targets, _ = _unpack((*tensors, *ctx.options, normalizer))
    if needs_twins_gradient(normalizer):
        gradients = _twins_gradients(outputs, targets, normalizer, upstream)
    else:
        gradients = _where_given(_gradient_op(*upstream[:-1], *outputs, *targets, normalizer), outputs)
    return *gradients, *(None for _ in targets), None


def _twins_gradients(
    outputs: HeadOutputs, targets: YoloxTargets, normalizer: Tensor, upstream: tuple[Tensor | None, ...]
) -> list[Tensor | None]:
    def losses_of(varied: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return reference.yolox_losses(outputs._replace(**varied), targets, normalizer)

    given = {name: output.float() for name, output in outputs._asdict().items() if output is not None}
    cotangents = tuple(torch.zeros_like(normalizer) if scalar is None else scalar for scalar in upstream)
    (gradients,) = torch.func.vjp(losses_of, given)[1](cotangents)
    return [gradients.get(name) for name in outputs._fields]


_decode_op = register(
    "decode_yolox(Tensor pred_reg, Tensor anchors, str box_format) -> Tensor",
    run=_decode,
    fake=_allocate_boxes,
    gradient=Gradient(_decode_backward, _save_decoding),
)
_ARGUMENTS = (
    "Tensor? pred_reg, Tensor? pred_cls, Tensor? pred_obj, Tensor? decoded, Tensor anchors, Tensor positive_index, "
    "Tensor labels, Tensor iou, Tensor boxes, str box_format, str box_loss, float box_weight, bool use_l1"
)
_loss_op = register(
    f"yolox_loss({_ARGUMENTS}, Tensor counts) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    run=_run,
    fake=_allocate_losses,
    gradient=Gradient(_backward, _save),
)
_UPSTREAM = ", ".join(f"Tensor? d_{name}" for name in _LOSSES)
_gradient_op = register(
    f"yolox_loss_backward({_UPSTREAM}, {_ARGUMENTS}, Tensor normalizer) -> (Tensor, Tensor, Tensor, Tensor)",
    run=_run_gradients,
    fake=_allocate_gradients,
)
