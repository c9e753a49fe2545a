import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdet
from fastdet import reference
from tests import box_sets
from tests.inputs import LAYOUTS, NON_FINITE, SEEDS, assert_identical, relayout, sprinkle, stored

THRESHOLDS = st.sampled_from([0.5, 0.3, 0.6, 0.0, 0.9, 1.0, 1 / 3])


@st.composite
def scored_boxes(draw, counts=(70, 9, 200, 33, 600, 1, 0)):
    torch.manual_seed(draw(SEEDS))
    count = draw(st.sampled_from(counts))
    boxes = draw(st.sampled_from(box_sets.ALL))(count)
    scores = draw(st.sampled_from([torch.rand(count), torch.randn(count).round(), torch.linspace(0, 1, count)]))
    if draw(st.booleans()):  # IoUs that equal the threshold, and boxes and scores that are not valid
        boxes = sprinkle((boxes / draw(st.sampled_from([1, 16]))).round(), (*NON_FINITE, 0, -1e30, 1e30), 0.02)
        scores = sprinkle(scores, (*NON_FINITE, -torch.nan, 0, -0.0), 0.1)
    return stored(draw, boxes), stored(draw, scores)


@given(scored_boxes(), THRESHOLDS, st.sampled_from(["iou", "diou"]))
def test_nms_equals_the_reference(backend, inputs, threshold, kind):
    assert_identical(backend(fastdet.nms, *inputs, threshold, kind=kind), reference.nms(*inputs, threshold, kind=kind))


CLASS_VALUES = [
    torch.arange(3),
    torch.arange(-60, 60, dtype=torch.int8),
    torch.tensor([-(2**63), 2**63 - 1, 1, 2**32 + 1, 2**53, 2**53 + 1]),
    torch.arange(3) * 30000,
    torch.tensor([0.0, -0.0, 0.5, 1], dtype=torch.half),
    torch.tensor([1, 1 + 1e-12], dtype=torch.float64),
]


@given(scored_boxes(), THRESHOLDS, st.sampled_from(CLASS_VALUES), LAYOUTS)
def test_batched_nms_is_nms_within_each_class(backend, inputs, threshold, values, layout):
    boxes, scores = inputs
    idxs = relayout(values[torch.randint(len(values), scores.shape)], layout)
    kept = backend(fastdet.batched_nms, boxes, scores, idxs, threshold)
    assert_identical(kept, reference.batched_nms(boxes, scores, idxs, threshold))
    members = (idxs == values[0]).nonzero().flatten()
    assert_identical(kept[idxs[kept] == values[0]], members[reference.nms(boxes[members], scores[members], threshold)])


@pytest.mark.parametrize("count", [1025, 2600])  # past one chunk on the GPU, and past two
@pytest.mark.parametrize(
    "make", [make if make is box_sets.chain else pytest.param(make, marks=pytest.mark.slow) for make in box_sets.ALL]
)
def test_large_inputs(backend, make, count):
    boxes = make(count)
    scores = torch.linspace(0, 1, count) if make is box_sets.chain else (torch.rand(count) * 1000).round()
    scores = sprinkle(scores, (torch.nan, -torch.nan, 0, -0.0), 0.01)
    assert_identical(backend(fastdet.nms, boxes, scores, 0.5), reference.nms(boxes, scores, 0.5))


@pytest.mark.slow
def test_a_tree_three_levels_deep(backend):
    # Each object's proposals are far from all others, so its best one is the answer.
    objects = box_sets.disjoint(700)
    owner, scores = torch.randint(700, (34000,)), torch.randperm(34000)
    best = scores.new_zeros(700).scatter_reduce(0, owner, scores, "amax")
    expected = scores.argsort()[best.sort(descending=True).values]
    assert_identical(backend(fastdet.nms, objects[owner] + torch.rand(34000, 4), scores, 0.3), expected)


def test_float64_is_compared_in_float64(backend):
    boxes = torch.tensor([[0, 0, 1, 1], [0, 0, 1, 0.5 + 1e-12], [5, 5, 6, 6]], dtype=torch.float64)
    scores = torch.tensor([1, 0.5, 1 + 1e-12], dtype=torch.float64)
    assert backend(fastdet.nms, boxes, scores, 0.5).tolist() == [2, 0]
    assert backend(fastdet.nms, boxes.float(), scores.float(), 0.5).tolist() == [0, 2, 1]


@pytest.mark.parametrize("kind", ["iou", "diou"])
def test_a_large_input_with_classes(backend, kind):
    inputs = box_sets.clustered(2300), torch.rand(2300), torch.randint(3, (2300,)), 0.4
    assert_identical(backend(fastdet.batched_nms, *inputs, kind=kind), reference.batched_nms(*inputs, kind=kind))


@pytest.mark.slow
def test_more_classes_than_the_spatial_order_tells_apart(backend):
    if backend.runs_cuda_sources:
        pytest.skip("only the CPU sorts by class")
    idxs = torch.arange(140_000) % 70_000 * 7
    assert backend(fastdet.batched_nms, box_sets.identical(140_000), torch.ones(140_000), idxs, 0.5).tolist() == [
        *range(70_000)
    ]


def test_a_small_result_keeps_no_large_buffer_alive():
    assert fastdet.nms(box_sets.identical(10_000), torch.rand(10_000), 0.5).untyped_storage().nbytes() == 8
