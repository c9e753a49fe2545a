"""`for_inference` on models that their users have changed."""

import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fastdet import models
from fastdet.models import folding
from fastdet.models.blocks import ConvBlock, Style
from fastdet.models.dense import DenseDetector
from fastdet.models.yolox import Yolox
from tests.models.test_models import pixels, settled

WIDTH = 8


class Reversed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.BatchNorm2d(WIDTH)

    def forward(self, x):
        return self.conv(self.norm(x))


class Branched(ConvBlock):
    def forward(self, x):
        return self.activation(self.norm(y := self.conv(x))) + y


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight / self.weight.std(), self.bias)


class Doubled(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * 2 + 1


class Reaching(nn.Module):
    """Uses the inside of a stock block."""

    def __init__(self):
        super().__init__()
        self.block = block()

    def forward(self, x):
        return self.block(x) + self.block.conv(x)


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view(x.shape)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += not self.training
        return x + (self.calls > 1)


def block(**layers):
    made = Style().spatial(WIDTH, WIDTH)
    for name, layer in layers.items():
        setattr(made, name, layer)
    return made


def hooked(name, *, before=False):
    module = (made := block()).get_submodule(name)
    if before:
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].abs() - 1)
    else:
        module.register_forward_hook(lambda _, __, output: output.abs() - 1)
    return made


def patched(name):
    module = (made := block()).get_submodule(name)
    module.forward = types.MethodType(lambda self, x: type(self).forward(self, x).abs() - 1, module)
    return made


def shared(name):
    first = block()
    return nn.Sequential(first, block(**{name: getattr(first, name)}))


def twice():
    conv = nn.Conv2d(WIDTH, WIDTH, 1)
    return nn.Sequential(conv, conv, nn.BatchNorm2d(WIDTH), conv)


ACTIVATIONS = nn.ReLU, nn.ReLU6, nn.SiLU, nn.LeakyReLU, nn.Hardswish, nn.GELU, nn.Mish, nn.PReLU, nn.Identity
LAYERS = "", "conv", "norm", "activation"
CHANGES = {
    **{kind.__name__: lambda kind=kind: block(activation=kind()) for kind in ACTIVATIONS},
    **{f"hook on {name}": lambda name=name: hooked(name) for name in LAYERS},
    **{f"pre-hook on {name}": lambda name=name: hooked(name, before=True) for name in LAYERS},
    **{f"forward of {name}": lambda name=name: patched(name) for name in LAYERS},
    **{f"shared {name}": lambda name=name: shared(name) for name in ("conv", "norm")},
    "one convolution thrice": twice,
    "norm first": Reversed,
    "block's subclass": lambda: Branched(nn.Conv2d(WIDTH, WIDTH, 1), "silu"),
    "convolution's subclass": lambda: block(conv=Standardised(WIDTH, WIDTH, 1)),
    "norm's subclass": lambda: block(norm=Doubled(WIDTH)),
    "group norm": lambda: block(norm=nn.GroupNorm(2, WIDTH)),
    "no statistics": lambda: block(norm=nn.BatchNorm2d(WIDTH, track_running_stats=False)),
    "reflected": lambda: block(conv=nn.Conv2d(WIDTH, WIDTH, 3, padding=1, padding_mode="reflect")),
    "same": lambda: block(conv=nn.Conv2d(WIDTH, WIDTH, 3, padding="same")),
    "weight norm": lambda: block(conv=nn.utils.parametrizations.weight_norm(nn.Conv2d(WIDTH, WIDTH, 1))),
}


def detector_with(*layers):
    backbone = nn.Sequential(Style().spatial(3, WIDTH, 4), *layers)
    detector = Yolox(backbone, nn.Identity(), nn.Identity(), (4,))
    return settled(detector, detector)


def assert_same_outputs(detector):
    faster, images = models.for_inference(detector), pixels(2, 3, 32, 96)
    with torch.no_grad():
        torch.testing.assert_close(faster(images), detector(images), rtol=1e-4, atol=1e-4)
    return faster


def is_rewritten(detector):
    return not isinstance(detector.backbone[0], ConvBlock) or isinstance(detector.backbone[0].norm, nn.Identity)


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer_gives_its_outputs_and_the_others_are_still_folded(change, caplog):
    assert is_rewritten(assert_same_outputs(detector_with(CHANGES[change]())))
    assert not caplog.text


@settings(max_examples=15)
@given(st.lists(st.sampled_from(sorted(CHANGES)), min_size=2, max_size=4))
def test_changes_together_give_their_outputs(changes):
    assert_same_outputs(detector_with(*(CHANGES[change]() for change in changes)))


def test_a_dilated_convolution_is_not_taken_for_winograds():
    dilated = nn.Sequential(ConvBlock(nn.Conv2d(128, 64, 3, padding=2, dilation=2), "silu")).eval()
    x = torch.randn(1, 128, 32, 32)
    torch.testing.assert_close(models.for_inference(dilated)(x), dilated(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("layer", "reason"), [(Reaching, "would change its outputs"), (Viewing, "raises Runtime")])
def test_what_only_running_shows_leaves_the_model_as_it_is(layer, reason, caplog):
    assert not is_rewritten(assert_same_outputs(detector_with(layer())))
    assert reason in caplog.text


def test_a_model_that_cannot_take_the_probe_is_left_as_it_is(caplog):
    detector = Yolox(nn.Sequential(Style().spatial(3, WIDTH, 4), nn.Linear(24, 5)), nn.Identity(), nn.Identity(), (4,))
    assert not is_rewritten(assert_same_outputs(settled(detector, detector)))
    assert "no faster copy can be checked" in caplog.text


def test_a_part_with_a_users_code_gives_its_outputs():
    part, x = Reaching(), torch.randn(2, WIDTH, 9, 9)
    part(x)
    torch.testing.assert_close(models.for_inference(part)(x), part.eval()(x))


def test_a_changed_class_is_noticed(monkeypatch):
    monkeypatch.setattr(ConvBlock, "forward", lambda self, x: self.norm(self.activation(self.conv(x))))
    assert not is_rewritten(assert_same_outputs(detector_with()))


def test_the_probe_leaves_no_trace():
    detector, seen = detector_with(block()), []
    detector.backbone[1].register_forward_hook(lambda _, __, output: seen.append(output.shape))
    random_state = torch.get_rng_state()
    faster = models.for_inference(detector)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.packed is None for module in faster.modules() if isinstance(module, folding._FusedBlock))
    faster(pixels(1, 3, 32, 32))
    assert seen == [(1, WIDTH, 8, 8)]


def test_a_users_module_does_not_remember_the_probe():
    detector = detector_with(block())
    detector.head = Counting().eval()
    detector.head.forward(torch.zeros(1))  # from its second call on, it is steady
    assert models.for_inference(detector).head.calls == 1


def test_a_detectors_subclass_is_still_folded():
    class Mirrored(Yolox):
        def forward(self, images):
            return DenseDetector.forward(self, images.flip(3))

    (detector := detector_with(block())).__class__ = Mirrored
    assert is_rewritten(assert_same_outputs(detector))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_every_block_of_a_stock_model_is_fused():
    assert not any(isinstance(own, ConvBlock) for own in models.for_inference(models.build("yolox-nano")).modules())
