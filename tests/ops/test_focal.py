import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from fastdet import losses
from fastdet.reference.focal import focal_sums
from tests.inputs import LAYOUTS, SEEDS, relayout
from tests.ops.test_library import each_device


def formula(x, labels, quality, alpha, gamma):
    """As the papers state them, against a dense target."""
    p, target = x.sigmoid(), one_hot(labels.clamp(min=-1) + 1, x.shape[-1] + 1)[..., 1:].double()
    if quality is None:
        weight = torch.where(target > 0, alpha * (-x).sigmoid() ** gamma, (1 - alpha) * p**gamma)
    else:
        target = target * quality[..., None]
        weight = torch.where(target > 0, target, alpha * p**gamma)
    return (weight * binary_cross_entropy_with_logits(x, target, reduction="none")).sum(-1)


def loss_and_gradient(x, upstream, labels, quality, **options):
    x = x.detach().requires_grad_()
    loss = (
        losses.focal_loss(x, labels, **options)
        if quality is None
        else losses.varifocal_loss(x, labels, quality, **options)
    )
    return loss.detach(), torch.autograd.grad(loss, x, upstream)[0]


@given(
    SEEDS,
    st.sampled_from([(2, 37, 3), (1, 5, 80), (9, 1), (2, 3, 300), (3, 8), (2, 0, 4), (0, 4, 2), (2, 70, 17)]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.float64]),
    LAYOUTS,
    st.sampled_from([2.0, 1.5, 0.0, 0.7, 5.0]),
    st.booleans(),
)
def test_it_equals_the_formula(backend, seed, shape, dtype, layout, gamma, is_varifocal):
    torch.manual_seed(seed)
    x, labels = relayout((torch.randn(shape) * 8).to(dtype), layout), torch.randint(-2, shape[-1], shape[:-1])
    quality = torch.rand(shape[:-1]).round(decimals=1) if is_varifocal else None
    upstream, exact = torch.randn(shape[:-1]), x.double().requires_grad_()
    expected = formula(exact, labels, quality, 0.3, gamma)
    loss, gradient = backend(loss_and_gradient, x, upstream, labels, quality, alpha=0.3, gamma=gamma)
    torch.testing.assert_close(loss, expected.float(), rtol=2e-5, atol=2e-5)
    rounding = max(torch.finfo(dtype).eps, 2e-5)
    torch.testing.assert_close(
        gradient, torch.autograd.grad(expected, exact, upstream.double())[0].to(dtype), rtol=rounding, atol=2e-5
    )
    torch.testing.assert_close(focal_sums(exact, labels, quality, 0.3, 0.3 if is_varifocal else 0.7, gamma), expected)


def test_nan_shows_in_its_own_row_and_gets_no_gradient_once_masked(backend):
    x = torch.tensor([[torch.nan, 0], [-torch.inf, -torch.inf], [1, 2]])
    loss, gradient = backend(loss_and_gradient, x, torch.tensor([0.0, 1, 1]), torch.tensor([1, -1, 0]), None)
    assert loss.isnan().tolist() == [True, False, False]
    assert loss[1] < 1e-20
    assert gradient[:2].abs().max() < 1e-20 < gradient[2].abs().min()


@pytest.mark.parametrize("label", [3, 0.5, torch.nan])
def test_a_bad_label_is_named(backend, label):
    if backend.device == "cuda":
        pytest.skip("a device-side assert would end the process's CUDA context")
    message = "device-side assert" if backend.runs_cuda_sources else f"a label is {label} but pred_cls has 3 classes"
    with pytest.raises((ValueError, RuntimeError), match=message):
        backend(losses.focal_loss, torch.zeros(2, 3), torch.tensor([0, label]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gamma": -1}, "gamma is -1"),
        ({"alpha": 2}, "alpha is 2"),
        ({"labels": torch.zeros(2, 5, 3)}, r"labels has shape \[2, 5, 3\] but must be \[2, 5\]"),
        ({"quality": torch.zeros(5)}, r"quality has shape \[5\]"),
        ({"pred_cls": torch.zeros(3)}, r"pred_cls has shape \[3\]"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    good = {"pred_cls": torch.zeros(2, 5, 3), "labels": torch.zeros(2, 5), "quality": torch.zeros(2, 5)}
    with pytest.raises(ValueError, match=message):
        losses.varifocal_loss(**good | arguments)


@pytest.mark.slow
@each_device
def test_opcheck(device):
    x, labels = torch.randn(2, 5, 3, device=device), torch.randint(-1, 3, (2, 5), device=device)
    others = labels, torch.rand_like(x[..., 0]), 1.0, 0.75, 2.0
    for op, arguments in ("focal_loss", (x.clone().requires_grad_(),)), ("focal_loss_backward", (x[..., 1], x)):
        assert set(torch.library.opcheck(getattr(torch.ops.fastdet, op), (*arguments, *others)).values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_second_derivatives_and_forward_mode():
    x, labels = torch.randn(4, 3), torch.tensor([0, -1, 2, -1])
    expected = torch.func.hessian(lambda x: formula(x, labels, None, 0.25, 2).sum())(x.double()).float()
    for hessian in torch.autograd.functional.hessian, lambda total, x: torch.func.hessian(total)(x):
        torch.testing.assert_close(hessian(lambda x: losses.focal_loss(x, labels).sum(), x), expected)
