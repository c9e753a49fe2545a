import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastdet
from fastdet import reference, scenes
from fastdet.demo.agreement import check_assignment
from fastdet.reference.near_ties import unexplained_ota
from tests.inputs import BOX_FORMATS, NON_FINITE, SEEDS, assert_identical, from_corners, sprinkle
from tests.ops.test_focal import formula as focal_formula


def as_in_the_paper(pred_boxes, pred_cls, anchors, gt_boxes, gt_labels):
    """One image, in float64, with every class's loss and the iterations in logs."""
    (boxes, count), logits = (len(gt_boxes), len(anchors)), pred_cls.double()
    in_box, in_center = reference.candidate_masks(anchors, gt_boxes)
    iou = reference.box_iou(gt_boxes.double(), pred_boxes.double())
    rows = [focal_formula(logits, label.expand(count), None, 0.25, 2) for label in [*gt_labels, torch.tensor(-1)]]
    cost = torch.stack(rows)
    cost[:boxes] += -1.5 * iou.clamp(min=1e-7).log() + 1e6 * ~(in_box & in_center)
    k = (iou * (in_box & in_center)).topk(20).values.sum(1).floor().clamp(min=1)
    supply, u = torch.cat([k, count - k.sum(0, keepdim=True)])[:, None], torch.zeros(boxes + 1, 1)
    for _ in range(50):
        v = -(u - cost / 0.1).logsumexp(0, keepdim=True)
        u = supply.log() - (v - cost / 0.1).logsumexp(1, keepdim=True)
    plan = (u + v - cost / 0.1).exp()
    winner = (plan / plan.amax(1, keepdim=True)).argmax(0)
    return winner.where(winner < boxes, -1), k


@pytest.mark.slow
def test_it_is_the_papers_on_real_outputs(real_scene):
    for image in 0, 5:
        boxes, cls, obj, gt_boxes, gt_labels = (field[image] for field in (*real_scene[:3], *real_scene[4:]))
        logits = (cls.float().sigmoid() * obj.float().sigmoid()[:, None]).logit(1e-12)
        real = (gt_labels >= 0) & ((gt_boxes[:, 2:] - gt_boxes[:, :2]).amin(1) > 8)  # those hold an anchor
        arguments = boxes, logits, real_scene.anchors, gt_boxes[real], gt_labels[real].long()
        expected, k = as_in_the_paper(*arguments)
        assert (expected >= 0).sum() > 0.7 * k.sum() > 10
        for module in fastdet, reference:
            assert_identical(module.ota_assign(*arguments).gt_index, expected)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    SEEDS, st.sampled_from([(2, 64, 6), (1, 96, 1), (2, 32, 30), (2, 64, 0), (0, 32, 2)]), BOX_FORMATS, st.booleans()
)
def test_it_equals_the_reference(backend, seed, sizes, box_format, is_spoilt):
    torch.manual_seed(seed)
    scene = scenes.generate(images=max(sizes[0], 1), size=sizes[1], classes=3, boxes=sizes[2], seed=seed)
    boxes, cls, gt_boxes, labels = (field[: sizes[0]] for field in (*scene[:2], *scene[4:]))
    if is_spoilt:
        boxes, cls, gt_boxes = (sprinkle(tensor, NON_FINITE, 0.02) for tensor in (boxes, cls, gt_boxes))
        labels = sprinkle(labels, [-1], 0.2)
    arguments = from_corners(boxes, box_format), cls, scene.anchors, from_corners(gt_boxes, box_format), labels
    found = backend(fastdet.ota_assign, *arguments, box_format=box_format)
    expected = reference.ota_assign(*arguments, box_format=box_format)
    # Where boxes outnumber the anchors, two rows can peak at one anchor, and then rounding decides.
    near_tie_count = check_assignment("ota_assign", found, expected, arguments, {"box_format": box_format})
    assert near_tie_count <= 0.1 * found.gt_index.numel() * (sizes[2] == 30)


def test_the_proof_allows_either_box_of_a_tie_and_nothing_else():
    scene = scenes.generate(images=1, size=96, classes=3, boxes=3)
    truth = (torch.cat([field, field[:, :1]], 1) for field in scene[4:])  # box 3 repeats box 0
    arguments = *scene[:2], scene.anchors, *truth
    gt_index = reference.ota_assign(*arguments).gt_index
    is_tied = (gt_index == 0) | (gt_index == 3)
    assert is_tied.any()
    for answer in range(-1, 4):
        is_possible = is_tied if answer in (0, 3) else gt_index == answer
        assert_identical(unexplained_ota(torch.full_like(gt_index, answer), *arguments), ~is_possible)


def test_a_box_between_the_anchors_takes_one_nearby():
    anchors = fastdet.anchor_grid((32, 32), (8,))
    boxes = torch.cat([anchors[:, :2] - 5, anchors[:, :2] + 5], 1)
    found = fastdet.ota_assign(boxes, torch.zeros(16, 1), anchors, torch.tensor([[5.0, 5, 6, 6]]), torch.tensor([0]))
    assert found.positive_index[:2].tolist() == [0, -1]


@pytest.mark.parametrize("module", [fastdet, reference])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epsilon": 0}, "epsilon is 0"),
        ({"iterations": 0}, "iterations is 0"),
        ({"gt_labels": torch.full((1, 2), 3)}, "holds 3 but pred_cls has 3"),
    ],
)
def test_bad_arguments_are_named(module, change, message):
    arguments = scenes.generate(images=1, size=32, classes=3, boxes=2)._asdict()
    del arguments["pred_obj"]
    with pytest.raises(ValueError, match=message):
        module.ota_assign(**arguments | change)
