"""What every loss over a pyramid promises. tests/models/test_mmdetection.py checks their values."""

import functools

import pytest
import torch
from hypothesis import given, settings

import fastdet
from fastdet import losses, scenes
from fastdet.losses.pyramid import level_sizes
from tests.inputs import SEEDS, assert_identical, random_boxes
from tests.ops.test_focal import formula as focal_formula

SIZE = 96, 160
CELLS = sum(level_sizes(SIZE))
# The columns of each one's outputs, and its anchors a cell.
SHAPES = dict.fromkeys(("fcos", "atss", "ota"), ((4, 3, 1), 1)) | dict.fromkeys(("fsaf", "foveabox"), ((4, 3), 1))
SHAPES |= dict.fromkeys(("retinanet", "ghm"), ((4, 3), 9)) | {"vfnet": ((4, 3, 4), 1)}
each_loss = pytest.mark.parametrize("name", SHAPES)


def outputs_for(name, images=2):
    columns, anchors = SHAPES[name]
    made = [
        torch.rand(images, CELLS * anchors, count) * (30 if name == "vfnet" and count == 4 else 2) for count in columns
    ]
    return [made[0], made[1] - 3, *made[2:]]


def run(name, outputs, boxes, labels, compiler=lambda loss: loss):
    outputs = [output.detach().requires_grad_() for output in outputs]
    counts = {"class_counts": torch.zeros(30), "box_counts": torch.zeros(10)} if name == "ghm" else {}
    loss = compiler(getattr(losses, f"{name}_loss"))(*outputs, SIZE, boxes, labels, **counts)
    return loss, torch.autograd.grad(loss.total, outputs)


@each_loss
@settings(max_examples=5)
@given(SEEDS)
def test_padding_and_empty_boxes_and_the_backgrounds_regression_change_nothing(name, seed):
    torch.manual_seed(seed)
    outputs, boxes, labels = outputs_for(name), random_boxes(6, size=90), torch.randint(3, (6,))
    loss, gradients = run(name, outputs, [boxes, boxes[:0]], [labels, labels[:0]])
    assert (loss.gt_index[0] >= 0).any()
    assert all(gradient.any() and gradient.isfinite().all() for gradient in gradients)

    useless = torch.tensor([[9.0, 9, 50, 50], [20, 20, 20, 60], [5, torch.nan, 60, 60]])
    boxes, labels = torch.cat([boxes, useless]), torch.cat([labels, torch.tensor([-1, 0, 1])])
    if name not in ("ota", "fsaf"):  # those assign by it
        outputs[0] = outputs[0].where(loss.gt_index[..., None] >= 0, torch.nan)
    again = run(name, outputs, boxes.expand(2, -1, -1), torch.stack([labels, labels * 0 - 1]))
    torch.testing.assert_close(again, (loss, gradients))


@each_loss
def test_a_batch_without_objects_trains_only_the_classes(name):
    loss, gradients = run(name, outputs_for(name), torch.empty(2, 0, 4), torch.empty(2, 0))
    assert loss.total == loss.parts["cls"] > 0
    assert [bool(gradient.any()) for gradient in gradients] == [False, True, False][: len(gradients)]


@each_loss
def test_half_precision_is_read_by_value(name):
    outputs, truth = (
        [output.bfloat16() for output in outputs_for(name)],
        (random_boxes(2, 4, size=90), torch.ones(2, 4)),
    )
    assert_identical(run(name, outputs, *truth)[0], run(name, [output.float() for output in outputs], *truth)[0])


@each_loss
def test_it_compiles_to_one_graph_and_so_never_waits(name):
    arguments = name, outputs_for(name), random_boxes(2, 4, size=90), torch.ones(2, 4)
    compiler = functools.partial(torch.compile, fullgraph=True, backend="eager")
    torch.testing.assert_close(run(*arguments, compiler), run(*arguments))


@each_loss
def test_bad_inputs_are_named(name):
    boxes = random_boxes(2, 1)
    with pytest.raises(ValueError, match="gt_labels holds 3 but pred_cls has 3 classes"):
        run(name, outputs_for(name), boxes, torch.full((2, 1), 3))
    with pytest.raises(
        ValueError, match=r"pred_reg has shape \[2, 7, 4\] but must be \[B, \d+, 4\] for images of this size"
    ):
        run(name, [output[:, :7] for output in outputs_for(name)], boxes, torch.ones(2, 1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run("atss", outputs_for("atss", 0), torch.empty(0, 1, 4), torch.empty(0, 1)), "at least one image"),
        (lambda: losses.decode_retinanet(torch.zeros(1, CELLS, 4), SIZE), "for images of this size"),
        (lambda: losses.fcos_loss(*outputs_for("fsaf"), None, SIZE, [], []), "pred_centerness is None"),
        (lambda: losses.ghm_r_loss(torch.ones(1, 4), torch.ones(1).bool(), torch.zeros(9), mu=0), "mu is 0"),
        (
            lambda: losses.ghm_r_loss(torch.ones(1, 4), torch.ones(1).bool(), torch.zeros(9), momentum=1),
            "momentum is 1",
        ),
        (
            lambda: losses.ghm_r_loss(torch.ones(1, 4), torch.ones(1).bool(), torch.zeros(9).half()),
            "bin_counts is torch.float16",
        ),
    ],
)
def test_other_bad_inputs_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_ghm_ignores_what_is_not_counted():
    loss = losses.ghm_c_loss(
        torch.tensor([[0.0], [torch.nan]]), torch.zeros(2), torch.tensor([True, False]), torch.zeros(3), momentum=0
    )
    assert loss == pytest.approx(0.693147)


@pytest.mark.parametrize("count", [254, 255, 256])  # where the priorities outgrow a byte
def test_the_smallest_of_many_boxes_wins(count):
    half = 12 + torch.randperm(count)[:, None] / 20
    boxes = torch.cat([44 - half, 44 + half], 1).repeat_interleave(2, 1)[None]
    loss, _ = run("fcos", outputs_for("fcos", 1), boxes, torch.zeros(1, count))
    assert loss.gt_index[0, 5 * 20 + 5] == half.argmin()


@pytest.mark.parametrize("weigh_by_iou", [False, True])
def test_otas_loss_is_the_formula(weigh_by_iou):
    (reg, cls, quality), boxes, labels = outputs_for("ota", 1), random_boxes(1, 5, size=90), torch.randint(3, (1, 5))
    loss = losses.ota_loss(reg, cls, quality, SIZE, boxes, labels, **{"weigh_by_iou": True} if weigh_by_iou else {})
    points = fastdet.anchor_grid(SIZE, (8, 16, 32, 64, 128)).double()
    decoded = points[:, :2].repeat(1, 2) + reg[0] * points[:, 2:] * torch.tensor([-1, -1, 1, 1])
    matched = fastdet.reference.ota_assign(decoded, cls[0], points, boxes[0], labels[0])
    positive = matched.foreground
    iou, giou = (
        fastdet.reference.box_iou(decoded, matched.boxes, kind=kind, aligned=True)[positive] for kind in ("iou", "giou")
    )
    weight = iou.clamp(min=0.01) if weigh_by_iou else torch.ones_like(iou)
    expected = {
        "cls": focal_formula(cls[0].double(), matched.labels, None, 0.25, 2).sum() / positive.sum(),
        "box": 2 * (weight * (1 - giou)).sum() / weight.sum(),
        "iou": 0.5 * torch.nn.functional.binary_cross_entropy_with_logits(quality[0, positive, 0].double(), iou),
    }
    torch.testing.assert_close(loss.parts, expected, check_dtype=False, rtol=1e-5, atol=0)


def test_one_to_one_is_the_formula():
    scene = scenes.generate(images=2, size=64, classes=2, boxes=5)
    assignment, selection = fastdet.simota_assign(*scene), torch.randn(2, 84, requires_grad=True)
    scores = torch.rand(2, 84).double()
    scores[0, 0] = 1
    passed, target = scores * selection.double().sigmoid(), torch.zeros(2, 84).double()
    quality = assignment.iou**0.8 * passed**0.2
    for own, gt_index, own_quality in zip(target, assignment.gt_index, quality, strict=True):
        for box in gt_index[gt_index >= 0].unique():
            own[own_quality.where(gt_index == box, -1).argmax()] = 1
    expected = torch.nn.functional.binary_cross_entropy(passed, target, reduction="sum") / target.sum()
    loss = losses.one_to_one_loss(selection, scores.log(), assignment)
    assert target.sum() >= 8
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(*(torch.autograd.grad(total, selection) for total in (loss, expected)))
