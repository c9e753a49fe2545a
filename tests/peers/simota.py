"""The peers' SimOTA, each as `prepare(scene) -> (run, to_gt_index)`.

`run` is the work that the peer's own trainer does for a batch; layout changes stay outside it.
"""

import importlib

import torch

from tests.inputs import from_corners
from tests.peers.frameworks import importing_yolox, is_installed, prepare_mmdet


def _images(scene):
    """Each image's valid ground truth, and the rows that it came from."""
    for image, labels in enumerate(scene.gt_labels):
        rows = (labels >= 0).nonzero().flatten()
        yield image, scene.gt_boxes[image, rows], labels[rows], rows


def mmdet_assigner(scene, kind, options, predictions, *between):
    """`predictions(image)` gives the fields of its pred_instances."""
    prepare_mmdet()
    from mmdet.registry import TASK_UTILS
    from mmengine.structures import InstanceData

    assigner, images = TASK_UTILS.build({"type": kind, **options}), list(_images(scene))
    inputs = [
        (InstanceData(**predictions(image)), *between, InstanceData(bboxes=boxes, labels=labels))
        for image, boxes, labels, _ in images
    ]

    def to_gt_index(results):
        lookups = (torch.cat([rows.new_full((1,), -1), rows]) for *_, rows in images)  # it counts from 1
        return torch.stack(
            [lookup[result.gt_inds.clamp(min=0)] for lookup, result in zip(lookups, results, strict=True)]
        )

    return lambda: [assigner.assign(*arguments) for arguments in inputs], to_gt_index


def mmdet(scene):
    priors = torch.cat([scene.anchors, scene.anchors[:, 2:]], dim=1)

    def predictions(image):
        scores = (scene.pred_cls[image].sigmoid() * scene.pred_obj[image, :, None].sigmoid()).sqrt_()
        return {"bboxes": scene.pred_boxes[image], "scores": scores, "priors": priors}

    return mmdet_assigner(scene, "SimOTAAssigner", {"center_radius": 2.5}, predictions)


def yolox_030_head():
    with importing_yolox("yolox-0.3.0"):
        return importlib.import_module("yolox.models.yolo_head").YOLOXHead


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
    "mmdet": (mmdet, "box_or_center", is_installed("mmdet")),
    "yolox-0.3.0": (yolox_030, "box_or_center", is_installed("yolox-0.3.0")),
    "yolox": (yolox, "center", is_installed("yolox")),
}
