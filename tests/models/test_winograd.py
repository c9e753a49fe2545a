import io

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fastdet.models.winograd import Conv3x3, convolve


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(4, 128, 16, 16), (1, 130, 35, 38), (7, 128, 1, 175), (5, 128, 61, 66)])
def test_it_equals_a_convolution_in_float64(backend, shape, memory_format):
    if backend.runs_cuda_sources:
        pytest.skip("only the CPU has these kernels")
    inputs = [torch.randn(own).contiguous(memory_format=memory_format) for own in (shape, (70, shape[1], 3, 3))]
    inputs = [tensor.requires_grad_() for tensor in (*inputs, torch.randn(70))]
    y, expected = convolve(*inputs), torch.conv2d(*(tensor.double() for tensor in inputs), padding=1)
    assert "Winograd" in y.grad_fn.name()
    upstream = torch.randn_like(y)
    found, exact = ((own, *torch.autograd.grad(own.mul_(2), inputs, upstream.to(own.dtype))) for own in (y, expected))
    assert max((a - b).abs().max() / b.std() for a, b in zip(found, exact, strict=True)) < 2e-5


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_it_does_all_that_a_convolution_does():
    conv, x = Conv3x3(128, 64), torch.randn(1, 128, 32, 32, requires_grad=True)
    torch.jit.save(torch.jit.trace(conv, x), io.BytesIO())

    def derivatives(layer):
        (first,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        batched = torch.autograd.grad(layer(x), (x, conv.weight), torch.ones(2, 1, 64, 32, 32), is_grads_batched=True)
        return (
            torch.func.grad(lambda x: layer(x).square().sum())(x),
            *batched,
            *torch.autograd.grad(first.square().sum(), conv.weight),
        )

    pairs = zip(
        derivatives(conv), derivatives(lambda x: torch.conv2d(x, conv.weight, conv.bias, padding=1)), strict=True
    )
    assert max((own - expected).norm() / expected.norm() for own, expected in pairs) < 1e-5


def test_a_mode_sees_a_plain_convolution():
    conv, x = Conv3x3(128, 64), torch.randn(1, 128, 32, 32)
    with FlopCounterMode(display=False) as counter:
        conv(x)
    assert counter.get_total_flops() == 2 * 32 * 32 * conv.weight.numel()
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        assert conv(torch.zeros(1, 128, 32, 32)).shape == (1, 64, 32, 32)
