"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3) on the CPU, where oneDNN multiplies four times as often."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

from fastdet.backends import launch_on_cpu
from fastdet.models.products import is_plain_float32, product

TILE, PATCH = 4, 6  # the sides of a tile of outputs, and of the inputs that it needs
LEAST_INPUTS, LEAST_OUTPUTS, LEAST_TILES = 128, 64, 64  # under these, the transforms cost more than they save
VALUES_AT_A_TIME = 2**16  # in each of the 36 planes, so that they stay in the cache


def _transforms() -> tuple[Tensor, ...]:
    """Toom-Cook: evaluate at five points and infinity, multiply, and interpolate. Points near 1 keep rounding small."""
    points = torch.tensor([0, 0.625, -0.625, 1.5, -1.5], dtype=torch.float64, device="cpu")

    def evaluation(terms: int) -> Tensor:
        return torch.cat(
            [points[:, None] ** torch.arange(terms, device="cpu"), pad(points.new_ones(1, 1), (terms - 1, 0))]
        )

    matrices = evaluation(PATCH).inverse().T, torch.kron(evaluation(3), evaluation(3)), evaluation(TILE).T
    return tuple(matrix.float().contiguous() for matrix in matrices)


_OF_INPUT, _OF_WEIGHT, _TO_OUTPUT = _transforms()  # [6, 6] for each axis, [36, 9] for both, [4, 6] for each


def gains(x: Tensor, weight: Tensor, stride: Sequence[int]) -> bool:
    """In a lower precision, the transforms would magnify the rounding."""
    return (
        is_plain_float32(x)
        and (x.dim(), *weight.shape[1:], *stride) == (4, x.shape[-3], 3, 3, 1, 1)
        and weight.dtype is x.dtype
        and weight.shape[1] >= LEAST_INPUTS
        and weight.shape[0] >= LEAST_OUTPUTS
        and x[:, 0].numel() >= LEAST_TILES * TILE**2
    )


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: tuple[int, ...] = (1, 1)) -> Tensor:
    """conv2d, padded by half the kernel."""
    if gains(x, weight, stride):
        y: Tensor = _Winograd.apply(x, weight, bias)
        return y
    # A dilation means nothing to a 1 x 1 kernel, but on one thread it makes torch choose oneDNN over MKL.
    is_nudged = is_plain_float32(x) and weight.shape[-1] == 1 and torch.get_num_threads() == 1
    return conv2d(x, weight, bias, stride, weight.shape[-1] // 2, 1 + is_nudged)


class Conv3x3(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, stride: int = 1, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, stride, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias, self.stride)


class Conv1x1(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return tiled_convolution(x, tiled_kernels(weight), bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled() or not is_plain_float32(upstream):  # a second derivative, or a batch of them
            geometry = [len(weight)], [1, 1], [1, 1], [1, 1], False, [0, 0], 1
            return tuple(torch.ops.aten.convolution_backward(upstream, x, weight, *geometry, ctx.needs_input_grad))
        return (
            tiled_convolution(upstream, tiled_kernels(weight.transpose(0, 1).flip(2, 3)), None) if of_x else None,
            _weight_gradient(x, upstream) if of_weight else None,
            upstream.sum((0, 2, 3)) if of_bias else None,
        )


def tiled_kernels(weight: Tensor) -> Tensor:  # [O, I, 3, 3] -> [36, O, I]
    return (_OF_WEIGHT @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(-1, *weight.shape[:2])


def tiled_convolution(x: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
    x, outputs, each_kernel = x.contiguous(memory_format=torch.channels_last), kernels.shape[1], kernels.unbind()
    y = torch.empty(len(x), outputs, *x.shape[2:], dtype=x.dtype, device="cpu", memory_format=torch.channels_last)
    bias = x.new_zeros(outputs) if bias is None else bias.float().expand(outputs).contiguous()
    for tiles in _runs(x, max(kernels.shape[1:])):
        products = list(map(product, _planes(x, tiles, _OF_INPUT), each_kernel))
        _launch("from_tiles", y, tiles, products, _TO_OUTPUT, bias)
    return y


def _weight_gradient(x: Tensor, upstream: Tensor) -> Tensor:
    x, upstream = (own.contiguous(memory_format=torch.channels_last) for own in (x, upstream))
    kernels = x.new_zeros(PATCH**2, upstream.shape[1], x.shape[1])
    for tiles in _runs(x, max(kernels.shape[1:]) // 2):
        planes = _planes(upstream, tiles, _TO_OUTPUT.T.contiguous()), _planes(x, tiles, _OF_INPUT)
        for kernel, outputs, inputs in zip(kernels, *planes, strict=True):
            kernel += product(outputs.T, inputs.T)
    return (_OF_WEIGHT.T @ kernels.view(PATCH**2, -1)).view(3, 3, *kernels.shape[1:]).permute(2, 3, 0, 1)


def _runs(x: Tensor, channels: int) -> Iterator[range]:
    """Share out the tiles evenly. Fewer than there are channels would not repay reading the kernels."""
    total = len(x) * -(-x.shape[2] // TILE) * -(-x.shape[3] // TILE)
    runs = max(total // max(VALUES_AT_A_TIME * torch.get_num_threads() // channels, channels), 1)
    return (range(total * run // runs, total * (run + 1) // runs) for run in range(runs))


def _planes(x: Tensor, tiles: range, matrix: Tensor) -> Sequence[Tensor]:  # 36 of [tiles, C]
    values = len(tiles) * x.shape[1]
    # A spare cache line keeps the planes from competing for the same places in the cache.
    planes = x.new_empty(PATCH**2, values + 16)[:, :values].view(PATCH**2, len(tiles), -1).unbind()
    _launch("to_tiles", x, tiles, planes, matrix, matrix.shape[1])
    return planes


def _launch(kernel: str, x: Tensor, tiles: range, planes: Sequence[Tensor], *others: object) -> None:
    addresses = x.new_tensor([plane.data_ptr() for plane in planes], dtype=torch.int64)
    launch_on_cpu(kernel, x, *x.shape[2:], x.shape[1], tiles.start, len(tiles), addresses, *others)
