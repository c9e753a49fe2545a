"""The emulator's exp, reciprocal and square root are as wrong as a GPU's may be, and SimOTA allows for that."""

import ctypes
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import scenes
from fastdet.reference.near_ties import ROUNDING
from tests import assigners
from tests.emulator import build
from tests.inputs import SEEDS, assert_identical

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the emulator runs on Linux")


@pytest.fixture(scope="module")
def emulated():
    library = build.emulated_maths()

    def call(name, first, second=None):
        result, second = first.clone(), (first if second is None else second).contiguous()
        getattr(library, f"{name}_of")(len(result), *(ctypes.c_void_p(x.data_ptr()) for x in (result, second)))
        return result

    return call


def ulps_off(result, exact):
    return result.view(torch.int32) - exact.float().view(torch.int32)


def test_the_reciprocal_and_square_root_reach_their_bounds_on_both_sides(emulated):
    x = (torch.rand(100_000) * 160 - 80).exp()
    assert ulps_off(emulated("reciprocal", x), 1 / x.double()).unique().tolist() == [-1, 1]
    error = (emulated("sqrt", x) / x.double().sqrt() - 1) * 2**23
    assert -1 <= error.min() < -0.99
    assert 0.99 < error.max() <= 1


def test_the_error_of_exp_grows_with_its_argument(emulated):
    x = torch.rand(200_000) * 174 - 87
    error = ulps_off(emulated("exp", x), x.double().exp()).abs()
    # CUDA's guide bounds __expf one ulp lower. The emulator's ex2 is at its worst on every input.
    assert (error <= 3 + (1.173 * x.abs()).floor()).all()
    assert error[x.abs() < 0.1].max() >= 2
    assert error[x.abs() > 60].max() > 40


def test_denormals_are_flushed_and_special_cases_are_exact(emulated):
    inf, nan = torch.inf, torch.nan
    for name, inputs, results in (
        ("exp", [-90, -inf, 0, 1e-40, 89, nan], [0, 0, 1, 1, inf, nan]),
        ("reciprocal", [1e-38, 2e38, 0, inf, nan], [inf, 0, inf, 0, nan]),
        ("sqrt", [1e-40, 0, inf, -1], [0, 0, inf, nan]),
    ):
        assert_identical(emulated(name, torch.tensor(inputs)), torch.tensor(results))


@pytest.fixture(scope="module")
def logits():
    """Pairs from where exp overflows to where 1 - p is lost, and densely about the latter."""
    wide, confident = torch.linspace(-110, 110, 401), torch.linspace(-4, 19, 400)
    return torch.cartesian_prod(*[torch.cat([wide, confident])] * 2).T.contiguous()


def test_the_complement_is_within_what_the_near_tie_proof_allows(emulated, logits):
    cls, obj = logits.double().sigmoid()
    assert (emulated("complement", *logits) - (1 - (cls * obj).sqrt())).abs().max() < ROUNDING
    assert (emulated("complement_without_objectness", logits[0]) - (1 - cls)).abs().max() < ROUNDING


def test_the_bounds_that_skip_anchors_stay_below_every_cost(emulated, logits):
    assert emulated("bound_slack", *logits).min() >= 0


@settings(max_examples=20)
@given(SEEDS, st.sampled_from([-88, -5, 0, 9, 14, 16]), st.sampled_from([1e-6, 1e-3, 1]), st.sampled_from([0.3, 2.5]))
def test_costs_that_only_the_class_scores_tell_apart(backend, seed, level, spread, radius):
    torch.manual_seed(seed)
    scene = scenes.generate(images=1, size=64, classes=6, boxes=3, seed=seed)
    scene.pred_boxes[:] = scene.gt_boxes[:, :1]
    for scores in scene.pred_cls, scene.pred_obj:
        scores.normal_(level, spread)
    assigners.check_scene("simota_assign", scene, backend, center_radius=radius)
