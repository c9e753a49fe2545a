"""SimOTA's steps as ops of their own."""

import functools

import pytest
import torch

import fastdet
from fastdet import scenes
from tests.inputs import assert_identical

MODULES = {"fastdet": fastdet, "reference": fastdet.reference}


@pytest.mark.parametrize("name", [*MODULES, "compiled"])
def test_candidate_masks(race, device, name):
    scene = scenes.generate().to(device)
    op = MODULES[name].candidate_masks if name in MODULES else torch.compile(fastdet.reference.candidate_masks)
    run = functools.partial(op, scene.anchors, scene.gt_boxes)
    assert_identical(run(), fastdet.reference.candidate_masks(scene.anchors, scene.gt_boxes))
    race("8 x 30 x 8,400", "candidate_masks", name, run, device=device, target=2)


@pytest.mark.parametrize("name", [*MODULES, "yolox"])
def test_dynamic_k_match(race, device, name):
    scene = scenes.generate().to(device)
    iou = fastdet.box_iou(scene.gt_boxes, scene.pred_boxes)
    cost = torch.rand_like(iou) - 3 * (iou + 1e-8).log()
    expected = fastdet.reference.dynamic_k_match(cost, iou)
    if name == "yolox":
        match = pytest.importorskip("yolox.models.yolo_head").YoloxHead.simota_matching

        def run():
            foreground = torch.ones_like(expected.foreground)
            return [
                match(None, *image, 30, mask)[-1]
                for *image, mask in zip(cost, iou, scene.gt_labels, foreground, strict=True)
            ]

        assert_identical(torch.cat(run()), expected.gt_index[expected.foreground])
    else:
        run = functools.partial(MODULES[name].dynamic_k_match, cost, iou)
        assert_identical(run(), expected)
    race("8 x 30 x 8,400", "dynamic_k_match", name, run, device=device, target=2)
