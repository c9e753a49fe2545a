import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdet
from fastdet import reference
from fastdet.demo.agreement import check_soft_nms
from tests import box_sets
from tests.ops.test_nms import THRESHOLDS, scored_boxes

METHODS = ["gaussian", "linear"]


def assert_right(backend, *inputs, **options):
    check_soft_nms(backend(fastdet.soft_nms, *inputs, **options), reference.soft_nms(*inputs, **options))


@given(scored_boxes(counts=(40, 9, 140, 1, 0)), st.sampled_from(METHODS), THRESHOLDS, st.sampled_from([1e-3, 0, 0.3]))
def test_it_equals_the_reference(backend, inputs, method, threshold, min_score):
    assert_right(backend, *inputs, method=method, sigma=0.7, iou_threshold=threshold, min_score=min_score)


@pytest.mark.parametrize("method", METHODS)
def test_a_large_input(backend, method):
    assert_right(backend, box_sets.clustered(1100), torch.rand(1100), method=method, min_score=0.1)


@pytest.mark.parametrize(("method", "factor"), [("gaussian", math.exp(-(0.6**2) / 0.5)), ("linear", 0.4)])
def test_a_lowered_score_changes_the_order(backend, method, factor):
    boxes, scores = torch.tensor([[0.0, 0, 5, 1], [0, 0, 3, 1], [9, 9, 11, 11]]), torch.tensor([0.9, 0.8, 0.7])
    kept, new_scores = backend(fastdet.soft_nms, boxes, scores, method=method)
    assert kept.tolist() == [0, 2, 1]
    assert new_scores.tolist() == pytest.approx([0.9, 0.7, 0.8 * factor])
    assert backend(fastdet.soft_nms, boxes, scores, method=method, min_score=0.7)[0].tolist() == [0, 2]


@pytest.mark.parametrize("side", [4, 16])
def test_scores_that_tie_on_paper_go_by_index(backend, side):
    # In a symmetric grid, boxes get the same factors in different orders.
    low = torch.cartesian_prod(torch.arange(side), torch.arange(side)) * 8.0
    assert_right(backend, torch.cat([low, low + 32], 1), torch.ones(side * side))
