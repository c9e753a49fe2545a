import math

import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdet
from fastdet import reference
from tests.inputs import LAYOUTS, NON_FINITE, SEEDS, assert_identical, relayout, sprinkle, stored


@given(st.data())
def test_matches_equal_the_reference(backend, data):
    draw = data.draw
    torch.manual_seed(draw(SEEDS))
    batch = draw(st.sampled_from([(), (2,), (1,), (0,)]))
    shape = *batch, draw(st.sampled_from([6, 2, 1, 0])), draw(st.sampled_from([45, 5, 64, 600, 1100, 1, 0]))
    cost, iou = torch.randn(shape), torch.rand(shape) ** draw(st.sampled_from([1, 0.1, 100]))
    if draw(st.booleans()):  # ties everywhere, and -0 beside +0
        cost, iou = cost.round(), (iou * 10).round() / 10
    if draw(st.booleans()):
        cost, iou = (
            sprinkle(cost, NON_FINITE, draw(st.sampled_from([0.1, 1]))),
            sprinkle(iou, (*NON_FINITE, -1, 3), 0.05),
        )
    share = draw(st.sampled_from([None, 0.005, 0.1, 1]))
    options = {
        "preferred": None if share is None else relayout(torch.rand(shape) < share, draw(LAYOUTS)),
        "topk": draw(st.sampled_from([10, 1, 3, 32, 33, 70])),
    }
    arguments = stored(draw, cost), stored(draw, iou)
    assert_identical(
        backend(fastdet.dynamic_k_match, *arguments, **options), reference.dynamic_k_match(*arguments, **options)
    )


def test_preferred_come_first_and_forbidden_pairs_do_not_count(backend):
    cost = torch.tensor([[1, 2, 9, math.inf, math.nan]])
    iou = torch.tensor([[0.9, 0.8, 0.7, 1, 1]])
    preferred = torch.tensor([[False, False, True, True, True]])
    assert backend(fastdet.dynamic_k_match, cost, iou, preferred=preferred).gt_index.tolist() == [0, -1, 0, -1, -1]


def test_float64_costs_are_compared_in_float64(backend):
    cost = torch.tensor([[1e300, 1e5 + 2e-9, 1e5 + 1e-9], [1e300, math.inf, math.inf]], dtype=torch.float64)
    assert backend(fastdet.dynamic_k_match, cost, torch.zeros(2, 3)).gt_index.tolist() == [1, -1, 0]


def test_ious_are_summed_in_float32_highest_first(backend):
    # Each of the small ones is rounded away, so the sum stays just below 2.
    iou = torch.tensor([[0.7, 0.7, 0.6 - 2**-23, *[2**-25] * 17]])
    assert iou.double().sum() > 2
    assert backend(fastdet.dynamic_k_match, torch.zeros(1, 20), iou, topk=20).foreground.sum() == 1


def test_results_do_not_depend_on_the_thread_count(backend, set_threads):
    cost, iou = torch.randn(2, 12, 6000).round(), torch.rand(2, 12, 6000)
    set_threads(1 if backend.runs_cuda_sources else 3)
    assert_identical(backend(fastdet.dynamic_k_match, cost, iou), reference.dynamic_k_match(cost, iou))
