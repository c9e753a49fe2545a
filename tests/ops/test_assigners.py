"""What holds for every assigner."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdet
from fastdet import reference, scenes
from tests import assigners, awkward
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

each_assigner = pytest.mark.parametrize("name", assigners.NAMES)

CHOICES = {
    "simota_assign": {
        "from_logits": [False, True],
        "candidates": ["box_or_center", "center"],
        "center_radius": [None, None, 0.3, 50.0],
        "topk": [10, 10, 1, 3, 33, 70],
        "iou_weight": [3.0, 3.0, 0.0, 0.1],
        "cls_weight": [1.0, 1.0, 0.0, 20.0],
    },
    "task_aligned_assign": {
        "from_logits": [False, True],
        "topk": [10, 10, 1, 33, 70],
        "alpha": [0.5, 0.5, 0.0, 3.0],
        "beta": [6.0, 6.0, 0.0, 0.5],
        "min_size": [16.0, 0.0, 60.0],
        "final_topk": [None, None, 1, 4, 100],
    },
    "dynamic_soft_label_assign": {
        "center_radius": [3.0, 3.0, 0.3, 50.0],
        "topk": [13, 13, 1, 33, 70],
        "iou_weight": [3.0, 3.0, 0.0, 0.1],
    },
    "atss_assign": {"topk": [9, 9, 1, 2, 40]},
    "max_iou_assign": {
        "positive_iou": [0.5, 0.2, 0.0, 1.0],
        "negative_iou": [0.4, 0.0, 0.7, (0.05, 0.3)],
        "low_quality_iou": [0.0, 0.0, 0.3, None],
        "all_ties": [True, False],
    },
}


@st.composite
def problems(draw, name):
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
    options = {option: draw(st.sampled_from(values)) for option, values in CHOICES[name].items()}
    options["box_format"] = box_format = draw(BOX_FORMATS)
    by_anchor_boxes = name not in assigners.NEAR_TIE_PROOFS

    if by_anchor_boxes:
        shared = assigners.anchor_boxes(anchors, draw(st.sampled_from([4, 8, 0.5])))
        pred_boxes = draw(st.sampled_from([shared, pred_boxes[0], shared if name == "atss_assign" else pred_boxes]))
        gt_boxes = draw(st.sampled_from([gt_boxes, (gt_boxes / 4).round() * 4]))  # for ties
        if draw(st.booleans()):
            options["valid"] = relayout(torch.rand(pred_obj.shape) < draw(st.sampled_from([0.8, 0.05])), draw(LAYOUTS))
    if name == "atss_assign":
        count = len(anchors)
        options["level_sizes"] = draw(st.sampled_from([assigners.level_sizes(anchors), [count], [1, 0, count - 1]]))
    if "center_radius" in options and draw(st.booleans()):
        options["gt_centers"] = stored(draw, gt_boxes[..., :2] + torch.randn(*gt_labels.shape, 2) * 10)
    if draw(st.booleans()):
        anchors = torch.cat([anchors, anchors[:, 2:] * 1.5], dim=1)
    if not options.get("from_logits", True):
        pred_cls, pred_obj = pred_cls.sigmoid(), pred_obj.sigmoid()
    if draw(st.booleans()):
        pred_boxes, gt_boxes = (sprinkle(boxes, (*NON_FINITE, 0, 1e30), 0.03) for boxes in (pred_boxes, gt_boxes))
        extremes = (*NON_FINITE, 0, 1, 9, 40, -120)
        pred_cls, pred_obj = sprinkle(pred_cls, extremes, 0.3 / pred_cls.shape[-1]), sprinkle(pred_obj, extremes, 0.1)
        anchors, gt_labels = sprinkle(anchors, NON_FINITE, 0.01), sprinkle(gt_labels, (-1, -7), 0.2)

    arguments = [stored(draw, from_corners(pred_boxes, box_format))]
    if not by_anchor_boxes:
        arguments += stored(draw, pred_cls), stored(draw, anchors)
    if name == "simota_assign":
        pred_obj = stored(draw, pred_obj)
        arguments.insert(2, [pred_obj, pred_obj[..., None], None][draw(st.integers(0, 2))])
    gt_labels = gt_labels.to(draw(st.sampled_from([torch.int64, torch.int16, torch.float32])))
    return [*arguments, stored(draw, from_corners(gt_boxes, box_format)), relayout(gt_labels, draw(LAYOUTS))], options


@each_assigner
@given(data=st.data())
def test_result_equals_the_reference_outside_near_ties(backend, name, data):
    arguments, options = data.draw(problems(name))
    before = [None if tensor is None else tensor.clone() for tensor in arguments]
    assigners.assert_right(name, backend(getattr(fastdet, name), *arguments, **options), *arguments, **options)
    assert_identical(arguments, before)


@pytest.mark.parametrize("name", assigners.NEAR_TIE_PROOFS)
def test_a_wrong_anchor_is_not_taken_for_a_near_tie(name):
    arguments, _ = assigners.call_on(name, scenes.generate(images=1, size=160, boxes=6))
    result = getattr(reference, name)(*arguments)
    positives = result.positive_index[0, :2]
    gt_index = result.gt_index.clone()
    gt_index[0, positives] = torch.stack([torch.tensor(-1), (gt_index[0, positives[1]] + 1) % 6])
    assert_identical(assigners.NEAR_TIE_PROOFS[name](gt_index, *arguments)[0].nonzero().flatten(), positives)


@pytest.mark.slow
@each_assigner
def test_real_outputs(backend, real_scene, name):
    scene = scenes.Scene(*(tensor if tensor is real_scene.anchors else tensor[:2] for tensor in real_scene))
    assert assigners.check_scene(name, scene, backend).foreground.sum() > 100


@pytest.mark.slow
@each_assigner
@pytest.mark.parametrize("reshape", awkward.ALL)
def test_awkward_scenes(backend, name, reshape):
    assigners.check_scene(name, reshape(scenes.generate(images=2, size=416, classes=20, boxes=12)), backend)


@each_assigner
def test_a_crowd_of_boxes(backend, name):
    # More than a block holds at once.
    assigners.check_scene(name, scenes.generate(images=1, size=96, classes=2, boxes=300), backend)


@each_assigner
def test_many_anchors(backend, name):
    # More groups of tiles than a SIMD batch holds, and more tiles and chunks than a block takes at once.
    scene = scenes.generate(images=1, size=960, classes=1, boxes=3)
    scene.gt_boxes[0, 0] = torch.tensor([900, 945, 903, 948])  # so small that it holds no anchor
    assigners.check_scene(name, scene, backend)


def image_of(scene, image):
    return scenes.Scene(*(tensor if tensor is scene.anchors else tensor[image] for tensor in scene))


@pytest.mark.slow
@each_assigner
@pytest.mark.parametrize("reshape", [awkward.one_crowded_image, awkward.tiny_boxes_under_huge_predictions])
def test_results_depend_on_neither_threads_nor_other_images(backend, set_threads, name, reshape):
    scene = reshape(scenes.generate(images=3, size=160, classes=5, boxes=120))
    set_threads(1)
    alone = [assigners.run(name, image_of(scene, image), backend) for image in range(3)]
    set_threads(5)
    assert_identical(tuple(assigners.run(name, scene, backend)), tuple(map(torch.stack, zip(*alone, strict=True))))


@each_assigner
def test_lists_of_ground_truth_equal_padding(backend, name):
    scene = scenes.generate(images=3, size=96, classes=300, boxes=4)
    scene.gt_boxes[..., 2:] += 30
    scene.gt_labels[0], scene.gt_labels[1, 2:] = -1, -1
    # An image without objects often comes as torch.tensor([]), in whatever dtype; it must not set the others'.
    boxes, labels = ([torch.tensor([], dtype=torch.uint8), padded[1, :2], padded[2]] for padded in scene[4:])
    listed = assigners.run(name, scene._replace(gt_boxes=boxes, gt_labels=labels), backend)
    assert_identical(listed, assigners.run(name, scene, backend))
    assert listed.foreground[1:].any(-1).all()


@each_assigner
@pytest.mark.parametrize(
    ("images", "anchors", "boxes", "classes"), [(0, 5, 2, 3), (2, 0, 2, 3), (2, 5, 0, 3), (2, 5, 0, 0)]
)
def test_empty_inputs(backend, name, images, anchors, boxes, classes):
    shapes = (images, anchors, 4), (images, anchors, classes), (images, anchors), (anchors, 3), (images, boxes, 4)
    scene = scenes.Scene(*map(torch.ones, shapes), torch.zeros(images, boxes))
    scene.gt_boxes[..., 2:] = 9
    result = assigners.check_scene(name, scene, backend)
    assert result.gt_index.tolist() == [[-1] * anchors] * images


@each_assigner
def test_one_image_without_objects_may_pass_an_empty_tensor(backend, name):
    scene = image_of(scenes.generate(images=1, size=32), 0)
    scene = scene._replace(gt_boxes=torch.tensor([]), gt_labels=torch.tensor([]))
    assert assigners.run(name, scene, backend).gt_index.tolist() == [-1] * 21


@pytest.mark.parametrize(  # few, since each failed launch uses up some of ThreadSanitizer's 8,128 threads
    ("name", "label"),
    [
        *zip(assigners.NAMES, [2**40, 3, 3, 3, 0.5], strict=True),
        *(("simota_assign", label) for label in (3, 0.5, math.inf, math.nan)),
    ],
)
def test_a_bad_label_is_named(backend, capfd, name, label):
    if backend.device == "cuda":
        pytest.skip("a device-side assert ends the process; see test_gpu.py")
    classes = "pred_cls has 3 classes"
    if name not in assigners.NEAR_TIE_PROOFS:
        classes, label = f"the limit is {2**30} classes", 2**30 if label == 3 else label
    scene = scenes.generate(images=2, size=32, classes=3, boxes=2)
    scene = scene._replace(gt_labels=torch.tensor([[0, -1], [1, label]]))
    with pytest.raises(RuntimeError if backend.runs_cuda_sources else ValueError) as error:
        assigners.run(name, scene)
    message = capfd.readouterr().out if backend.runs_cuda_sources else str(error.value)
    assert f"gt_labels holds {label} (image 1, box 1) but {classes}" in message
    with pytest.raises(ValueError, match=f"gt_labels holds {label} but {classes}"):
        assigners.run(name, scene, module=reference)


@pytest.mark.parametrize("name", ["task_aligned_assign", "dynamic_soft_label_assign"])
def test_exact_ties_go_to_the_lower_index(backend, name):
    # Two equal boxes, and four equal predictions at one distance from their centre.
    box, anchors = torch.tensor([0.0, 0, 16, 16]), fastdet.anchor_grid((16, 16), strides=(8,))
    arguments = box.expand(4, 4), torch.zeros(4, 1), anchors, box.expand(2, 4), torch.zeros(2)
    assert backend(getattr(fastdet, name), *arguments, topk=2).gt_index.tolist() == [0, 0, -1, -1]


def test_max_iou_never_matches_a_box_to_anchors_that_it_does_not_touch(backend):
    # With its min_pos_iou of 0, MMDetection gives such a box every anchor of the image.
    anchor_boxes = torch.tensor([[0.0, 0, 10, 10], [10, 0, 20, 10], [20, 0, 30, 10]])
    gt_boxes = torch.tensor([[0.0, 0, 10, 9], [90, 90, 95, 95], [12, 2, 12, 8]])
    result = backend(fastdet.max_iou_assign, anchor_boxes, gt_boxes, torch.arange(3))
    assert (result.gt_index.tolist(), result.ignored.any()) == ([0, -1, -1], False)
