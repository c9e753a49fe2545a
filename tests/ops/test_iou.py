import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdet
from fastdet import reference
from tests.inputs import (
    BOX_FORMATS,
    NON_FINITE,
    SEEDS,
    assert_identical,
    from_corners,
    random_boxes,
    relayout,
    sprinkle,
    stored,
)

KINDS = ["iou", "giou", "diou", "ciou", "iof"]
COUNTS = st.sampled_from([0, 1, 3, 7, 8, 17, 33, 70, 257, 300])


@st.composite
def box_pairs(draw):
    torch.manual_seed(draw(SEEDS))
    options = {"kind": draw(st.sampled_from(KINDS)), "aligned": draw(st.booleans()), "box_format": draw(BOX_FORMATS)}
    batches = draw(st.sampled_from([((), ()), ((2,), (2,)), ((2, 1), (2,)), ((), (2,)), ((0,), (1,))]))
    rows = draw(COUNTS)
    sets = []
    for batch, count in zip(batches, (rows, rows if options["aligned"] else draw(COUNTS)), strict=True):
        boxes = random_boxes(*batch, count, size=draw(st.sampled_from([6, 100])))
        if draw(st.booleans()):  # shared edges, and empty, inverted and non-finite boxes
            boxes = sprinkle(boxes.round(), (*NON_FINITE, 0, -0.0, 1, 2, 3), 0.1)
        sets.append(stored(draw, from_corners(boxes, options["box_format"])))
    return *sets, options


@given(box_pairs())
def test_scores_equal_the_reference(backend, pairs):
    *boxes, options = pairs
    actual, expected = backend(fastdet.box_iou, *boxes, **options), reference.box_iou(*boxes, **options)
    if options["kind"] == "ciou":  # each back end has its own arctangent
        torch.testing.assert_close(actual, expected, equal_nan=True)
    else:
        assert_identical(actual, expected)


def gradients(op, boxes1, boxes2, upstream, **options):
    boxes = [boxes.detach().requires_grad_() for boxes in (boxes1, boxes2)]
    return torch.autograd.grad(op(*boxes, **options), boxes, upstream)


@given(box_pairs(), st.sampled_from([torch.float32, torch.float64]), st.sampled_from(["contiguous", "transposed"]))
def test_gradients_equal_the_reference(backend, pairs, dtype, layout):
    *boxes, options = pairs
    boxes = [part.to(dtype) for part in boxes]
    upstream = relayout(torch.randn_like(reference.box_iou(*boxes, **options)), layout)
    actual = backend(gradients, fastdet.box_iou, *boxes, upstream, **options)
    for ours, theirs in zip(actual, gradients(reference.box_iou, *boxes, upstream, **options), strict=True):
        scale = theirs.abs().max().item() if theirs.numel() else 0
        tolerance = 300 * torch.finfo(dtype).eps * max(scale, 1)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "iof"])  # CIoU holds alpha constant
@pytest.mark.parametrize("aligned", [False, True])
def test_gradients_match_finite_differences(backend, kind, aligned):
    boxes = [
        backend.place(random_boxes(3, size=10).double() + torch.tensor([0, 0, 5, 5])).requires_grad_() for _ in "ab"
    ]

    def score(a, b):
        return fastdet.box_iou(a, b, kind=kind, aligned=aligned)

    assert torch.autograd.gradcheck(score, boxes)
    assert torch.autograd.gradgradcheck(score, boxes, fast_mode=True)


def test_known_values(backend):
    a, b = torch.tensor([[0.0, 0, 4, 2]]), torch.tensor([[2.0, 1, 5, 4]])
    iou, distance = 2 / 15, (1.5**2 + 1.5**2) / (5**2 + 4**2)
    aspect = 4 / math.pi**2 * (math.atan(2) - math.atan(1)) ** 2
    expected = {
        "iou": iou,
        "giou": iou - 5 / 20,
        "diou": iou - distance,
        "ciou": iou - distance - aspect**2 / (1 - iou + aspect),
        "iof": 2 / 8,
    }
    assert {kind: backend(fastdet.box_iou, a, b, kind=kind).item() for kind in KINDS} == pytest.approx(expected)


def test_every_half_precision_number_is_read_exactly(backend):
    for dtype in torch.float16, torch.bfloat16:
        values = torch.arange(-(2**15), 2**15).short().view(dtype)
        boxes = torch.stack([values, torch.zeros_like(values), values.abs() * 2, torch.ones_like(values)], dim=1)
        other = torch.tensor([[-1.0, 0, 1, 1]])
        assert_identical(backend(fastdet.box_iou, other, boxes), reference.box_iou(other, boxes))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8])
def test_integer_boxes(backend, dtype):
    boxes = random_boxes(21, size=70).to(dtype)
    assert_identical(backend(fastdet.box_iou, boxes, boxes), reference.box_iou(boxes.float(), boxes.float()))


def test_a_masked_infinite_box_leaves_the_gradients_finite(backend):
    predictions = torch.tensor([[0, 0, 4, 4], [0, 0, math.inf, 4]])
    upstream = torch.tensor([[1.0], [0.0]])
    first, second = backend(
        gradients, fastdet.box_iou, predictions, torch.tensor([[1.0, 1, 5, 5]]), upstream, kind="ciou"
    )
    assert first[0].ne(0).all()
    assert first[1].eq(0).all()
    assert second.isfinite().all()


def test_half_precision_boxes_get_half_precision_gradients(backend):
    a, b = random_boxes(5).half(), random_boxes(6).bfloat16()
    actual = backend(gradients, fastdet.box_iou, a, b, torch.ones(5, 6), kind="giou")
    torch.testing.assert_close(actual, gradients(reference.box_iou, a, b, torch.ones(5, 6), kind="giou"))


@pytest.mark.parametrize(("rows", "columns"), [(700, 300), (30, 5000), (9000, 5)])
def test_results_do_not_depend_on_the_thread_count(backend, set_threads, rows, columns):
    a, b, upstream = random_boxes(rows), random_boxes(columns), torch.randn(rows, columns)
    results = []
    for threads in 1, 3:
        set_threads(1 if backend.runs_cuda_sources else threads)
        results.append((backend(fastdet.box_iou, a, b), *backend(gradients, fastdet.box_iou, a, b, upstream)))
    assert_identical(*results)
    assert_identical(results[0][0], reference.box_iou(a, b))


def test_half_precision_denormals_survive_flushing(backend):
    boxes = torch.tensor([[0, 0, 2**-23, 1], [0, 0, 2**-22, 1]], dtype=torch.half)
    torch.set_flush_denormal(True)
    try:
        assert backend(fastdet.box_iou, boxes[:1], boxes[1:]).item() == 0.5
    finally:
        torch.set_flush_denormal(False)
