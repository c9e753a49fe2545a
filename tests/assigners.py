"""Every assigner behind one call on a scene, and the check of its result."""

import torch

import fastdet
from fastdet import reference
from fastdet.reference.near_ties import unexplained_anchors
from tests import near_ties
from tests.inputs import assert_identical

NAMES = ["simota_assign", "task_aligned_assign", "dynamic_soft_label_assign", "atss_assign", "max_iou_assign"]

# The others rank by IoUs and distances alone, which are exact.
UNEXPLAINED = {
    "simota_assign": unexplained_anchors,
    "task_aligned_assign": near_ties.unexplained_task_aligned,
    "dynamic_soft_label_assign": near_ties.unexplained_soft_label,
}


def anchor_boxes(anchors, scale=8):
    """ATSS's: a square of `scale` strides about each point."""
    half = anchors[:, 2:3] * scale / 2
    return torch.cat([anchors[:, :2] - half, anchors[:, :2] + half], -1)


def level_sizes(anchors):
    return anchors[:, 2].unique(return_counts=True)[1].tolist() or [0]


def call_on(name, scene):
    """Give the assigner's arguments and options."""
    if name == "simota_assign":
        return tuple(scene), {}
    if name in UNEXPLAINED:
        return (*scene[:2], *scene[3:]), {}
    options = {"level_sizes": level_sizes(scene.anchors)} if name == "atss_assign" else {}
    return (anchor_boxes(scene.anchors), *scene[4:]), options


def run(name, scene, backend=lambda op, *arguments, **options: op(*arguments, **options), module=fastdet):
    arguments, options = call_on(name, scene)
    return backend(getattr(module, name), *arguments, **options)


def assert_right(name, result, *arguments, **options):
    """Equal to the reference in every field, but for proven near-ties."""
    expected = getattr(reference, name)(*arguments, **options)
    same = result.gt_index == expected.gt_index
    if name not in UNEXPLAINED or (same.all() and name != "task_aligned_assign"):
        assert_identical(result, expected)
        return
    if not same.all():
        assert not UNEXPLAINED[name](result.gt_index, *arguments, **options).any()
    for field in "labels", "foreground", "boxes":
        assert_identical(getattr(result, field)[same], getattr(expected, field)[same])
    assert_identical(result.num_positives, result.foreground.sum(-1))
    assert_identical(result.positive_index[result.positive_index >= 0], result.foreground.nonzero()[:, -1])
    if name != "task_aligned_assign":
        assert_identical(result.iou[same], expected.iou[same])
        return
    torch.testing.assert_close(result.iou[same], expected.iou[same], rtol=0, atol=near_ties.CIOU_ERROR)
    whole_images = same.all(-1)  # a score depends on its box's other anchors
    torch.testing.assert_close(result.score[whole_images], expected.score[whole_images], rtol=1e-4, atol=1e-5)


def check_scene(name, scene, backend, **changes):
    arguments, options = call_on(name, scene)
    result = backend(getattr(fastdet, name), *arguments, **options | changes)
    assert_right(name, result, *arguments, **options | changes)
    return result
