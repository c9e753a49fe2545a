"""Live comparisons with Ultralytics' and MMDetection's assigners."""

import pytest
import torch

import fastdet
from fastdet import scenes
from tests import assigners
from tests.inputs import assert_identical, in_float32
from tests.peers.assigners import PEERS
from tests.peers.frameworks import peer


@pytest.fixture(params=["real", "generated"])
def scene(request):
    if request.param == "generated":
        return scenes.generate(images=2, size=320, classes=5, boxes=40)
    return in_float32(request.getfixturevalue("real_scene"))


def both(require, name, scene, ours, theirs):
    framework, prepare = PEERS[name]
    peer(require, framework)
    run, to_gt_index = prepare(scene, **theirs)
    arguments, options = assigners.call_on(name, scene)
    results = run()
    return getattr(fastdet, name)(*arguments, **options | ours), results, to_gt_index(results)


@pytest.mark.parametrize("final_topk", [None, 1, 4])
def test_task_aligned(require, scene, final_topk):
    ours, theirs, gt_index = both(
        require, "task_aligned_assign", scene, {"final_topk": final_topk}, {"topk2": final_topk}
    )
    target_scores = theirs[2].sum(-1)
    # Its topk may return anchors whose metric is 0. They learn nothing.
    assert_identical(ours.gt_index.where(ours.score > 0, -1), gt_index.where(target_scores > 0, -1))
    torch.testing.assert_close(ours.score, target_scores, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("radius", "topk"), [(3.0, 13), (1.0, 30)])
def test_soft_label(require, scene, radius, topk):
    options = {"center_radius": radius, "topk": topk}, {"soft_center_radius": radius, "topk": topk}
    ours, theirs, gt_index = both(require, "dynamic_soft_label_assign", scene, *options)
    assert_identical(ours.gt_index, gt_index)
    assert_identical(ours.iou, torch.stack([result.max_overlaps for result in theirs]).clamp(min=0))


@pytest.mark.parametrize("topk", [9, 20])
def test_atss(require, scene, topk):
    # Off the half pixels, where two anchors are equally near and its topk returns either.
    scene = scene._replace(gt_boxes=scene.gt_boxes + torch.rand(scene.gt_boxes.shape) * 0.2)
    ours, theirs, gt_index = both(require, "atss_assign", scene, {"topk": topk}, {"topk": topk})
    assert_identical(ours.gt_index, gt_index)
    assert_identical(ours.iou, torch.stack([result.max_overlaps for result in theirs]).clamp(min=0))


@pytest.mark.parametrize(
    "options",
    [
        ({}, {}),
        ({"all_ties": False}, {"gt_max_assign_all": False}),
        ({"positive_iou": 0.7, "low_quality_iou": 0.3}, {"pos_iou_thr": 0.7, "min_pos_iou": 0.3}),
        (
            {"negative_iou": (0.1, 0.5), "low_quality_iou": None},
            {"neg_iou_thr": (0.1, 0.5), "match_low_quality": False},
        ),
    ],
)
def test_max_iou(require, scene, options):
    ours, theirs, gt_index = both(require, "max_iou_assign", scene, *options)
    assert_identical(ours.gt_index, gt_index)
    assert_identical(ours.iou, torch.stack([result.max_overlaps for result in theirs]))
    assert_identical(ours.ignored, torch.stack([result.gt_inds < 0 for result in theirs]))
