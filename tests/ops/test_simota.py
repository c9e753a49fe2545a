import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdet
from fastdet import reference, scenes
from fastdet.reference.near_ties import unexplained_anchors
from tests import awkward
from tests.inputs import (
    BOX_FORMATS,
    LAYOUTS,
    NON_FINITE,
    SEEDS,
    assert_identical,
    from_corners,
    relayout,
    sprinkle,
    stored,
)

RULES = ["box_or_center", "center"]


def assert_right(result, *arguments, **options):
    """Equal to the reference in every field, but for proven near-ties."""
    expected = reference.simota_assign(*arguments, **options)
    same = result.gt_index == expected.gt_index
    if same.all():
        assert_identical(result, expected)
        return
    assert not unexplained_anchors(result.gt_index, *arguments, **options).any()
    for name in "labels", "iou", "foreground", "boxes":
        assert_identical(getattr(result, name)[same], getattr(expected, name)[same])
    assert_identical(result.num_positives, result.foreground.sum(-1))
    assert_identical(result.positive_index[result.positive_index >= 0], result.foreground.nonzero()[:, -1])


@st.composite
def problems(draw):
    seed = draw(SEEDS)
    torch.manual_seed(seed)
    scene = scenes.generate(
        images=draw(st.sampled_from([1, 2])),
        size=draw(st.sampled_from([96, 40, 160, 8])),
        classes=draw(st.sampled_from([3, 1, 16, 41, 700])),
        boxes=draw(st.sampled_from([7, 2, 35, 1, 0])),
        trained=draw(st.sampled_from([True, True, False])),
        seed=seed,
    )
    if reshape := draw(st.sampled_from([None] * 5 + awkward.ALL)):
        scene = reshape(scene)
    pred_boxes, pred_cls, pred_obj, anchors, gt_boxes, gt_labels = scene
    gt_boxes = gt_boxes + torch.tensor([-1, -1, 1, 1]) * draw(st.sampled_from([0, 5, 20]))
    options = {
        "box_format": draw(BOX_FORMATS),
        "from_logits": draw(st.booleans()),
        "candidates": draw(st.sampled_from(RULES)),
        "center_radius": draw(st.sampled_from([None, None, 0.3, 50.0])),
        "topk": draw(st.sampled_from([10, 10, 1, 3, 33, 70])),
        "iou_weight": draw(st.sampled_from([3.0, 3.0, 0.0, 0.1])),
        "cls_weight": draw(st.sampled_from([1.0, 1.0, 0.0, 20.0])),
    }
    if draw(st.booleans()):
        options["gt_centers"] = stored(draw, gt_boxes[..., :2] + torch.randn(*gt_labels.shape, 2) * 10)
    if draw(st.booleans()):
        anchors = torch.cat([anchors, anchors[:, 2:] * 1.5], dim=1)
    if not options["from_logits"]:
        pred_cls, pred_obj = pred_cls.sigmoid(), pred_obj.sigmoid()
    if draw(st.booleans()):
        pred_boxes, gt_boxes = (sprinkle(boxes, (*NON_FINITE, 0, 1e30), 0.03) for boxes in (pred_boxes, gt_boxes))
        extremes = (*NON_FINITE, 0, 1, 9, 40, -120)
        pred_cls, pred_obj = sprinkle(pred_cls, extremes, 0.3 / pred_cls.shape[-1]), sprinkle(pred_obj, extremes, 0.1)
        anchors, gt_labels = sprinkle(anchors, NON_FINITE, 0.01), sprinkle(gt_labels, (-1, -7), 0.2)
    pred_obj = draw(st.sampled_from([lambda obj: obj, lambda obj: obj[..., None], lambda obj: None]))(
        stored(draw, pred_obj)
    )
    arguments = (
        stored(draw, from_corners(pred_boxes, options["box_format"])),
        stored(draw, pred_cls),
        pred_obj,
        stored(draw, anchors),
        stored(draw, from_corners(gt_boxes, options["box_format"])),
        relayout(gt_labels.to(draw(st.sampled_from([torch.int64, torch.int16, torch.float32]))), draw(LAYOUTS)),
    )
    return arguments, options


@given(problems())
def test_result_equals_the_reference_outside_near_ties(backend, problem):
    arguments, options = problem
    before = [None if tensor is None else tensor.clone() for tensor in arguments]
    assert_right(backend(fastdet.simota_assign, *arguments, **options), *arguments, **options)
    assert_identical(list(arguments), before)


@given(SEEDS, st.sampled_from(RULES), st.sampled_from([3, 10, 40]), st.sampled_from([0.4, 2.5]))
def test_exact_ties_go_to_the_lower_index(backend, seed, rule, topk, radius):
    # A few distinct boxes and one score: costs are either equal or far apart, so nothing is a near-tie.
    torch.manual_seed(seed)
    anchors = fastdet.anchor_grid((96, 128))
    low = torch.randint(3, (6, 2)) * 24.0
    palette = torch.cat([low, low + torch.randint(1, 4, (6, 2)) * 24], dim=1)
    pred_boxes, gt_boxes = palette[torch.randint(6, (len(anchors),))], palette[torch.randint(6, (5,))]
    arguments = pred_boxes, torch.full((len(anchors), 2), 0.5), None, anchors, gt_boxes, torch.randint(2, (5,))
    options = {"from_logits": False, "candidates": rule, "topk": topk, "center_radius": radius}
    assert_identical(
        backend(fastdet.simota_assign, *arguments, **options), reference.simota_assign(*arguments, **options)
    )


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_real_outputs_give_the_peers_assignment(backend, head_outputs, real_scene, rule):
    result = backend(fastdet.simota_assign, *real_scene, candidates=rule)
    assert_identical(result.gt_index, torch.from_numpy(np.load(head_outputs)[f"expected_{rule}"]).long())
    assert_identical(result, reference.simota_assign(*real_scene, candidates=rule))


@pytest.mark.slow
@pytest.mark.parametrize("reshape", awkward.ALL)
def test_awkward_scenes(backend, reshape):
    scene = reshape(scenes.generate(images=2, size=480, classes=20, boxes=25))
    assert_right(backend(fastdet.simota_assign, *scene), *scene)


def test_a_crowd_of_boxes(backend):
    scene = scenes.generate(images=1, size=96, classes=2, boxes=300)  # more than a block holds at once
    assert_right(backend(fastdet.simota_assign, *scene), *scene)


@pytest.mark.slow
@pytest.mark.parametrize("reshape", [awkward.one_crowded_image, awkward.tiny_boxes_under_huge_predictions])
def test_results_depend_on_neither_threads_nor_other_images(backend, set_threads, reshape):
    scene = reshape(scenes.generate(images=3, size=160, classes=5, boxes=150))
    set_threads(1)
    alone = [
        backend(fastdet.simota_assign, *(tensor if tensor is scene.anchors else tensor[image] for tensor in scene))
        for image in range(3)
    ]
    set_threads(5)
    assert_identical(tuple(backend(fastdet.simota_assign, *scene)), tuple(map(torch.stack, zip(*alone, strict=True))))


def test_lists_of_ground_truth_equal_padding(backend):
    scene = scenes.generate(images=3, size=96, classes=300, boxes=4)
    scene.gt_labels[0], scene.gt_labels[1, 2:] = -1, -1
    centers = scene.gt_boxes[..., :2] + 3
    # An image without objects often comes as torch.tensor([]), in whatever dtype; it must not set the others'.
    boxes, labels, points = (
        [torch.tensor([], dtype=torch.uint8), padded[1, :2], padded[2]] for padded in (*scene[4:], centers)
    )
    listed = backend(fastdet.simota_assign, *scene[:4], boxes, labels, gt_centers=points)
    assert_identical(listed, reference.simota_assign(*scene, gt_centers=centers))
    assert listed.num_positives[1:].min() > 0


@pytest.mark.parametrize(
    ("images", "anchors", "boxes", "classes"), [(0, 5, 2, 3), (2, 0, 2, 3), (2, 5, 0, 3), (2, 5, 0, 0)]
)
def test_empty_inputs(backend, images, anchors, boxes, classes):
    shapes = (images, anchors, 4), (images, anchors, classes), (images, anchors), (anchors, 3), (images, boxes, 4)
    arguments = *map(torch.ones, shapes), torch.zeros(images, boxes)
    result = backend(fastdet.simota_assign, *arguments)
    assert_identical(result, reference.simota_assign(*arguments))
    assert result.num_positives.tolist() == [0] * images


def test_very_low_logits_still_rank(backend):
    # sigmoid(-110) is 0 in float32, which would tie these anchors at the cap of the BCE.
    box, anchors = torch.tensor([[0.0, 0, 16, 8]]), fastdet.anchor_grid((8, 16), strides=(8,))
    logits, pred_boxes = torch.tensor([[-120.0], [-110]]), torch.tensor([[0.0, 0, 4, 4]] * 2)
    result = backend(fastdet.simota_assign, pred_boxes, logits, torch.zeros(2), anchors, box, torch.tensor([0]))
    assert result.gt_index.tolist() == [-1, 0]


@pytest.mark.parametrize("label", [3, 2**40, 0.5, math.inf, math.nan])
def test_a_bad_label_is_named(backend, capfd, label):
    if backend.device == "cuda":
        pytest.skip("a device-side assert ends the process; see test_gpu.py")
    scene = scenes.generate(images=2, size=32, classes=3, boxes=2)
    scene = scene._replace(gt_labels=torch.tensor([[0, -1], [1, label]]))
    with pytest.raises(RuntimeError if backend.runs_cuda_sources else ValueError) as error:
        fastdet.simota_assign(*scene)
    message = capfd.readouterr().out if backend.runs_cuda_sources else str(error.value)
    assert f"gt_labels holds {label} (image 1, box 1) but pred_cls has 3 classes" in message
    with pytest.raises(ValueError, match=f"gt_labels holds {label} but"):
        reference.simota_assign(*scene)


@pytest.mark.slow
def test_offsets_past_32_bits(backend):
    scene = scenes.generate(images=2, size=64, classes=3, boxes=3)
    expected = backend(fastdet.simota_assign, *scene._replace(pred_cls=scene.pred_cls.half()))
    torch._C._set_deterministic_algorithms(False)  # so that the 4 GiB between the images are never touched
    far_apart = torch.empty_strided(scene.pred_cls.shape, (2**31 + 8, 3, 1), dtype=torch.half, device=backend.device)
    result = fastdet.simota_assign(*scene.to(backend.device)._replace(pred_cls=far_apart.copy_(scene.pred_cls)))
    assert_identical(result.gt_index.cpu(), expected.gt_index)


def test_many_anchors(backend):
    # More groups of tiles than a SIMD batch holds, and more tiles and chunks than a block takes at once.
    scene = scenes.generate(images=1, size=960, classes=1, boxes=3)
    scene.gt_boxes[0, 0] = torch.tensor([900, 945, 903, 948])  # so small that it borrows
    assert_right(backend(fastdet.simota_assign, *scene), *scene)


def test_one_image_without_objects_may_pass_an_empty_tensor(backend):
    scene = scenes.generate(images=1, size=32)
    predictions = (tensor[0] for tensor in scene[:3])
    result = backend(fastdet.simota_assign, *predictions, scene.anchors, torch.tensor([]), torch.tensor([]))
    assert result.gt_index.tolist() == [-1] * 21
