"""Registers ops as torch.ops.fastdet.*."""

from collections.abc import Callable
from typing import Any

import torch

LIBRARY = torch.library.Library("fastdet", "DEF")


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
    op: Callable[..., Any] = getattr(torch.ops.fastdet, name).default
    return op


def first_rows(buffer: torch.Tensor, count: int) -> torch.Tensor:
    """Cut a result to its size, without keeping much more memory alive than it needs."""
    is_wasteful = buffer.shape[0] > 2 * count + 4096
    return buffer[:count].clone() if is_wasteful else buffer.resize_(count)
