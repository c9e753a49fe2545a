"""The peers' SimOTA, each as `prepare(scene) -> (run, to_gt_index)`.

`run` is the work that the peer's own trainer does for a batch; layout changes stay outside it.
"""

import functools
import importlib
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch

from tests.inputs import from_corners

# Where scripts/install-peers puts it: it shares its import name with today's YOLOX.
YOLOX_030 = Path(os.environ.get("FASTDET_YOLOX_030", Path(sys.prefix, "yolox-0.3.0")))


def _images(scene):
    """Each image's valid ground truth, and the rows that it came from."""
    for image, labels in enumerate(scene.gt_labels):
        rows = (labels >= 0).nonzero().flatten()
        yield image, scene.gt_boxes[image, rows], labels[rows], rows


def mmdet(scene):
    from tests.peers import mmcv_shim

    mmcv_shim.install()
    from mmdet.models.task_modules.assigners import SimOTAAssigner
    from mmengine.structures import InstanceData

    assigner, images = SimOTAAssigner(center_radius=2.5), list(_images(scene))
    priors = torch.cat([scene.anchors, scene.anchors[:, 2:]], dim=1)

    def assign(image, boxes, labels):
        scores = (scene.pred_cls[image].sigmoid() * scene.pred_obj[image, :, None].sigmoid()).sqrt_()
        predictions = InstanceData(bboxes=scene.pred_boxes[image], scores=scores, priors=priors)
        return assigner.assign(predictions, InstanceData(bboxes=boxes, labels=labels))

    def to_gt_index(results):
        lookups = (torch.cat([rows.new_full((1,), -1), rows]) for *_, rows in images)  # it counts from 1
        return torch.stack([lookup[result.gt_inds] for lookup, result in zip(lookups, results, strict=True)])

    return lambda: [assign(*image[:3]) for image in images], to_gt_index


@functools.cache
def yolox_030_head():
    """Import it beside today's YOLOX, and leave no trace under their shared name."""

    def take_modules():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "yolox"}

    todays = take_modules()
    with mock.patch.object(sys, "path", [str(YOLOX_030), *sys.path]):
        head = importlib.import_module("yolox.models.yolo_head").YOLOXHead
    take_modules()
    sys.modules.update(todays)
    return head


def _yolox(scene, head_type, is_030):
    head = head_type(scene.pred_cls.shape[-1], width=0.125)
    strides = scene.anchors[None, :, 2]
    grid = strides, scene.anchors[None, :, 0] / strides - 0.5, scene.anchors[None, :, 1] / strides - 0.5
    pred_boxes, pred_obj = from_corners(scene.pred_boxes, "cxcywh"), scene.pred_obj[..., None]
    images = [(image, from_corners(boxes, "cxcywh"), labels, rows) for image, boxes, labels, rows in _images(scene)]

    def assign(image, boxes, labels):
        shared = boxes, labels, pred_boxes[image], *grid, scene.pred_cls
        if is_030:
            return head.get_assignments(
                image, len(boxes), len(scene.anchors), *shared, pred_boxes, pred_obj, None, None
            )
        return head.get_assignments(image, len(boxes), *shared, pred_obj)

    def to_gt_index(results):
        gt_index = torch.full(scene.pred_obj.shape, -1, device=strides.device)
        for (image, *_, rows), (_, foreground, _, matched, _) in zip(images, results, strict=True):
            gt_index[image, foreground] = rows[matched]
        return gt_index

    return lambda: [assign(*image[:3]) for image in images], to_gt_index


def yolox_030(scene):
    return _yolox(scene, yolox_030_head(), is_030=True)


def yolox(scene):
    from yolox.models.yolo_head import YoloxHead

    return _yolox(scene, YoloxHead, is_030=False)


# name: how to call it, its candidate rule, and whether it is installed
PEERS = {
    "mmdet": (mmdet, "box_or_center", bool(find_spec("mmdet"))),
    "yolox-0.3.0": (yolox_030, "box_or_center", YOLOX_030.exists()),
    "yolox": (yolox, "center", bool(find_spec("yolox"))),
}
