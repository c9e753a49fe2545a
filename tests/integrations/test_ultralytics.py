import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fastdet
from fastdet import scenes
from tests import assigners
from tests.inputs import from_corners
from tests.integrations.compare import assert_unchanged
from tests.peers import assigners as peer_assigners
from tests.peers import nms
from tests.peers.frameworks import peer


@pytest.fixture
def scene(require):
    peer(require, "torchvision")
    peer(require, "ultralytics")
    scene = scenes.generate(images=3, size=160, classes=4, boxes=6)
    scene.gt_boxes[..., 2:] += 8
    scene.gt_labels[1], scene.gt_labels[2, 3:] = -1, -1
    return scene


@pytest.mark.parametrize("options", [{}, {"topk2": 1}, {"stride": [16, 32]}, {"beta": 2.0}])
def test_all_that_the_assigner_returns_is_unchanged(scene, options):
    run, _ = peer_assigners.ultralytics(scene, **options)

    def learned():
        labels, boxes, scores, foreground, gt_index = run()
        learns = scores.any(-1)  # it may also take anchors whose metric is 0
        return scores, *(field[learns] for field in (labels, boxes, foreground, gt_index))

    assert_unchanged("ultralytics", learned, served=["_forward"], tolerance=1e-4)


def test_its_subclasses_keep_their_behaviour(scene):
    from ultralytics.utils import tal

    def rotated(boxes):
        return torch.cat([from_corners(boxes, "cxcywh"), torch.full_like(boxes[..., :1], 0.4)], -1)

    class PlainIou(tal.TaskAlignedAssigner):
        def iou_calculation(self, gt_bboxes, pd_bboxes):
            return fastdet.reference.box_iou(gt_bboxes, pd_bboxes, aligned=True)

    def run(assigner, convert=lambda boxes: boxes):
        real = scene.gt_labels[..., None] >= 0
        boxes = (
            convert(scene.pred_boxes),
            scene.anchors[:, :2],
            scene.gt_labels[..., None] * real,
            convert(scene.gt_boxes),
        )
        return assigner(topk=10, num_classes=4)(scene.pred_cls.sigmoid(), *boxes, real.float())

    assert_unchanged("ultralytics", lambda: run(tal.RotatedTaskAlignedAssigner, rotated), served=[], tolerance=0)
    assert_unchanged("ultralytics", lambda: run(PlainIou), served=[], tolerance=0)


@pytest.mark.parametrize(
    ("options", "served"),
    [
        ({}, True),
        ({"conf_thres": 0.9999}, True),
        ({"conf_thres": 0.0, "max_det": 7}, True),
        ({"multi_label": True, "classes": [1, 3]}, True),
        ({"agnostic": True, "nc": 2}, True),  # the other two are mask coefficients
        ({"max_nms": 500, "conf_thres": 0.0, "max_det": 5}, True),
        ({"max_nms": 20, "conf_thres": 0.0}, False),
        ({"classes": [2, 99]}, False),
        ({"max_wh": 0}, True),
        ({"max_det": None}, False),
        ({"rotated": True, "nc": 3}, False),
    ],
)
def test_non_max_suppression(scene, options, served):
    from ultralytics.utils.nms import non_max_suppression

    def run():
        return non_max_suppression(
            (nms.ultralytics_outputs(scene), None), **{"conf_thres": 1e-4} | options, return_idxs=True
        )

    assert_unchanged("ultralytics", run, served=["non_max_suppression"] * served, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_score_at_the_threshold_is_dropped(scene, dtype):
    from ultralytics.utils.nms import non_max_suppression

    outputs = torch.tensor([[[10, 50], [10, 50], [8, 8], [8, 8], [0.1, 0.101]]], dtype=dtype)
    (found,) = assert_unchanged(
        "ultralytics", lambda: non_max_suppression(outputs.clone(), 0.1), served=["non_max_suppression"]
    )
    assert len(found) == 1


def test_its_ddp_script_patches_each_worker(scene, tmp_path, monkeypatch):
    from ultralytics.utils import dist

    class Trainer:  # travels by value, as a user's own would
        def __init__(self, **_):
            self.args, self.model, self.callbacks = SimpleNamespace(), None, {}

        def train(self):
            with torch.profiler.profile() as profile:
                peer_assigners.ultralytics(scenes.generate(images=1, size=64))[0]()
            print(sorted({event.name for event in profile.events()} & {f"fastdet::{name}" for name in assigners.NAMES}))

    monkeypatch.setattr(dist, "USER_CONFIG_DIR", tmp_path)
    with fastdet.patch("ultralytics"):
        script = Path(dist.generate_ddp_file(Trainer()))
    assert script.read_text().index("fastdet.patch") < script.read_text().index("torch_load(")
    output = subprocess.check_output([sys.executable, script], text=True, env=os.environ | {"YOLO_OFFLINE": "1"})
    assert "['fastdet::task_aligned_assign']" in output
