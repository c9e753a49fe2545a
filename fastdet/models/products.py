"""Matrix products on the CPU through oneDNN. Torch's own go through MKL, which on AMD's cores has half the speed."""

from typing import Any

import torch
from torch import Tensor, nn

from fastdet.ops.library import under_forward_mode


def is_plain_float32(x: Tensor) -> bool:
    """Whether it is on the CPU, with no compiler, tracer, transform or lower precision in the way."""
    return (
        not (torch.compiler.is_compiling() or torch._C._is_tracing() or under_forward_mode())
        and not torch._C._len_torch_dispatch_stack()  # a mode would not see the kernels, and its tensors may be fake
        and x.is_cpu
        and x.dtype is torch.float32
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.matmul.fp32_precision != "bf16"  # type: ignore[attr-defined]
        and torch._C._has_storage(x)
    )


def product(x: Tensor, weight: Tensor) -> Tensor:  # [M, K], [N, K] -> [M, N], without a gradient
    if not (torch._C._has_mkldnn and x.numel()):
        return x @ weight.T
    y: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return y


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:  # [M, K]
        is_plain = is_plain_float32(x) and is_plain_float32(self.weight)
        y: Tensor = _Product.apply(x, self.weight) + self.bias if is_plain else super().forward(x)
        return y


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), multiply = ctx.saved_tensors, _Product.apply if is_plain_float32(upstream) else torch.inner
        return multiply(upstream, weight.T), multiply(upstream.T, x.T)
