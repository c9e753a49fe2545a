"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3) on the CPU, where oneDNN multiplies four times as often."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from fastdet.ops.library import under_forward_mode

TILE, PATCH = 4, 6  # the sides of a tile of outputs, and of the inputs that it needs
LEAST_INPUTS, LEAST_OUTPUTS, LEAST_TILES = 128, 64, 32  # under these, the transforms cost more than they save


def _transforms() -> tuple[Tensor, ...]:
    """Toom-Cook: evaluate at five points and infinity, multiply, and interpolate. Points near 1 keep rounding small."""
    points = torch.tensor([0, 0.625, -0.625, 1.5, -1.5], dtype=torch.float64, device="cpu")

    def evaluation(terms: int) -> Tensor:
        return torch.cat(
            [points[:, None] ** torch.arange(terms, device="cpu"), pad(points.new_ones(1, 1), (terms - 1, 0))]
        )

    sides = evaluation(PATCH).inverse().T, evaluation(3), evaluation(TILE).T
    return tuple(torch.kron(side.contiguous(), side.contiguous()).float() for side in sides)


_OF_INPUT, _OF_WEIGHT, _TO_OUTPUT = _transforms()  # [36, 36], [36, 9], [16, 36]


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...] = (1, 1)) -> Tensor:
    """conv2d, padded by half the kernel."""
    if (
        not (torch.compiler.is_compiling() or torch._C._is_tracing() or under_forward_mode())
        and x.is_cpu
        and x.dtype is torch.float32
        and not torch.is_autocast_enabled("cpu")
        # The transforms would magnify bfloat16's rounding.
        and torch.backends.mkldnn.matmul.fp32_precision != "bf16"  # type: ignore[attr-defined]
        and (*weight.shape[2:], *stride) == (3, 3, 1, 1)
        and weight.shape[1] >= LEAST_INPUTS
        and weight.shape[0] >= LEAST_OUTPUTS
        and x[:, 0].numel() >= LEAST_TILES * TILE**2
    ):
        y: Tensor = _Winograd.apply(x, weight, bias)
        return y
    return conv2d(x, weight, bias, stride, weight.shape[-1] // 2)


class Conv3x3(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, stride: int = 1, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, stride, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias, self.stride)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        y = _tiled_convolution(x, weight).detach()  # an activation could not change a view in place
        return y if bias is None else y.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _tiled_convolution(upstream, weight.transpose(0, 1).flip(2, 3)) if of_x else None,
            _weight_gradient(x, upstream) if of_weight else None,
            upstream.sum((0, 2, 3)) if of_bias else None,
        )


def _transformed(x: Tensor, transform: Tensor, side: int) -> Tensor:  # [B, C, H, W] -> [36, tiles, C]
    margin, (below, right) = (side - TILE) // 2, (-length % TILE for length in x.shape[2:])
    padded = pad(x.permute(0, 2, 3, 1), (0, 0, margin, right + margin, margin, below + margin))
    tiles = padded.unfold(1, side, TILE).unfold(2, side, TILE).permute(4, 5, 0, 1, 2, 3)
    return (transform @ tiles.reshape(side * side, -1)).view(PATCH**2, -1, x.shape[1])


def _tiled_convolution(x: Tensor, weight: Tensor) -> Tensor:
    (images, inputs, height, width), outputs = x.shape, len(weight)
    kernels = (_OF_WEIGHT @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(-1, outputs, inputs)
    products = _transformed(x, _OF_INPUT, PATCH) @ kernels.mT
    rows, columns = -(-height // TILE), -(-width // TILE)
    tiles = (_TO_OUTPUT @ products.reshape(PATCH**2, -1)).view(TILE, TILE, images, rows, columns, outputs)
    whole = tiles.permute(2, 3, 0, 4, 1, 5).reshape(images, rows * TILE, columns * TILE, outputs)
    return whole.narrow(1, 0, height).narrow(2, 0, width).contiguous().permute(0, 3, 1, 2)


def _weight_gradient(x: Tensor, upstream: Tensor) -> Tensor:
    kernels = _transformed(upstream, _TO_OUTPUT.T, TILE).mT @ _transformed(x, _OF_INPUT, PATCH)
    return (_OF_WEIGHT.T @ kernels.reshape(PATCH**2, -1)).view(3, 3, *kernels.shape[1:]).permute(2, 3, 0, 1)
