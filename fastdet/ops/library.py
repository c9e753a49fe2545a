"""Registers ops as torch.ops.fastdet.*."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastdet.backends import why_no_kernels

LIBRARY = torch.library.Library("fastdet", "DEF")

# By schema type, the Python types that the dispatcher would hand on as they are.
_UNCONVERTED = {"Tensor": (Tensor,), "str": (str,), "bool": (bool,), "int": (int,), "float": (float, int)}


class Gradient(NamedTuple):
    """As `torch.library.register_autograd` takes them."""

    backward: Callable[..., Any]
    setup_context: Callable[..., None]


def register(
    schema: str,
    *,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    gradient: Gradient | None = None,
    reads_on_host: bool = False,
) -> Callable[..., Any]:
    """Define an op for every device. `run` and `fake` check their arguments: callers may skip the wrapper."""
    tags = [torch.Tag.pt2_compliant_tag]
    if reads_on_host:  # for the size of its result
        tags += [torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe]
    name = LIBRARY.define(schema, tags=tags)
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastdet::{name}", fake, lib=LIBRARY)
    if gradient:
        torch.library.register_autograd(
            f"fastdet::{name}", gradient.backward, setup_context=gradient.setup_context, lib=LIBRARY
        )
    else:
        LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return _with_shortcut(getattr(torch.ops.fastdet, name).default, run, gradient and _recorded(run, gradient))


def _recorded(run: Callable[..., Any], gradient: Gradient) -> Callable[..., Any]:
    class FastdetOp(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            gradient.setup_context(ctx, arguments, result := run(*arguments))
            return result

        backward = staticmethod(gradient.backward)

    apply: Callable[..., Any] = FastdetOp.apply
    return apply


def _with_shortcut(op: Any, run: Callable[..., Any], recorded: Callable[..., Any] | None) -> Callable[..., Any]:
    """Skip the dispatcher where it would only call `run`: it takes a third of a small call."""
    choices = (_unconverted(str(argument.type)) for argument in op._schema.arguments)
    tensor_flags = {types: [kind is Tensor for kind in types] for types in itertools.product(*choices)}

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or _is_watched() or not (flags := tensor_flags.get((*map(type, arguments),))):
            return op(*arguments)
        chosen = run
        for tensor in itertools.compress(arguments, flags):
            if not torch._C._has_storage(tensor) or tensor.is_meta or tensor.is_neg():
                return op(*arguments)
            if recorded and tensor.requires_grad:
                chosen = recorded
        return chosen(*arguments)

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
    return torch.is_grad_enabled() or why_no_kernels(upstream.device) is not None


def first_rows(buffer: Tensor, count: int) -> Tensor:
    """Cut a result to its size, without keeping much more memory alive than it needs."""
    is_wasteful = buffer.shape[0] > 2 * count + 4096
    return buffer[:count].clone() if is_wasteful else buffer.resize_(count)
