"""Registers ops as torch.ops.fastdet.*."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastdet.backends import BACKENDS

LIBRARY = torch.library.Library("fastdet", "DEF")

# By schema type, the Python types that the dispatcher would hand on as they are.
_UNCONVERTED = {"Tensor": (Tensor,), "str": (str,), "bool": (bool,), "int": (int,), "float": (float, int)}


def register(
    schema: str,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    differentiable: bool = False,
    reads_on_host: bool = False,
) -> Callable[..., Any]:
    """Define an op for every device. `run` and `fake` check their arguments: callers may skip the wrapper."""
    tags = [torch.Tag.pt2_compliant_tag]
    if reads_on_host:  # for the size of its result
        tags += [torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe]
    name = LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastdet::{name}", fake, lib=LIBRARY)
    if not differentiable:
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return _with_shortcut(getattr(torch.ops.fastdet, name).default, run, differentiable)


def _with_shortcut(op: Any, run: Callable[..., Any], differentiable: bool) -> Callable[..., Any]:
    """Skip the dispatcher where it would only call `run`: it takes a third of a small call."""
    choices = (_unconverted(str(argument.type)) for argument in op._schema.arguments)
    tensor_flags = {types: [kind is Tensor for kind in types] for types in itertools.product(*choices)}

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or _is_watched() or not (flags := tensor_flags.get((*map(type, arguments),))):
            return op(*arguments)
        for tensor in itertools.compress(arguments, flags):
            is_plain = torch._C._has_storage(tensor) and not (tensor.is_meta or tensor.is_neg())
            if not is_plain or (differentiable and tensor.requires_grad):
                return op(*arguments)
        return run(*arguments)

    return call


def _unconverted(schema_type: str) -> tuple[type, ...]:
    if schema_type.startswith("Optional["):
        return type(None), *_unconverted(schema_type.removeprefix("Optional[")[:-1])
    return _UNCONVERTED.get(schema_type, ())


def _is_watched() -> bool:
    """Whether a mode, transform, tracer or profiler wants to see each op."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def under_forward_mode() -> bool:
    """A registered op has only a backward pass: forward mode would silently get zeros from it."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_twins_gradient(upstream: Tensor) -> bool:
    """A kernel's gradient has none of its own, so second derivatives go through the reference."""
    return torch.is_grad_enabled() or upstream.device.type not in BACKENDS


def first_rows(buffer: Tensor, count: int) -> Tensor:
    """Cut a result to its size, without keeping much more memory alive than it needs."""
    is_wasteful = buffer.shape[0] > 2 * count + 4096
    return buffer[:count].clone() if is_wasteful else buffer.resize_(count)
