"""The peers' other assigners, each as `prepare(scene) -> (run, to_gt_index)`; see simota.py."""

import torch

from tests import assigners
from tests.peers.simota import mmdet_assigner


def ultralytics(scene, **options):
    from ultralytics.utils.tal import TaskAlignedAssigner

    assigner = TaskAlignedAssigner(topk=10, num_classes=scene.pred_cls.shape[-1], alpha=0.5, **options)
    real = scene.gt_labels[..., None] >= 0
    scores, labels = scene.pred_cls.sigmoid(), (scene.gt_labels[..., None] * real).float()
    arguments = scores, scene.pred_boxes, scene.anchors[:, :2].contiguous(), labels, scene.gt_boxes * real, real.float()
    return lambda: assigner(*arguments), lambda result: result[4].where(result[3], -1)


def soft_label(scene, **options):
    priors = torch.cat([scene.anchors, scene.anchors[:, 2:]], dim=1)

    def predictions(image):
        return {"bboxes": scene.pred_boxes[image], "scores": scene.pred_cls[image], "priors": priors}

    return mmdet_assigner(scene, "DynamicSoftLabelAssigner", options, predictions)


def atss(scene, **options):
    priors, sizes = assigners.anchor_boxes(scene.anchors), assigners.level_sizes(scene.anchors)
    return mmdet_assigner(scene, "ATSSAssigner", {"topk": 9} | options, lambda _: {"priors": priors}, sizes)


def max_iou(scene, **options):
    priors, options = assigners.anchor_boxes(scene.anchors), {"pos_iou_thr": 0.5, "neg_iou_thr": 0.4} | options
    return mmdet_assigner(scene, "MaxIoUAssigner", options, lambda _: {"priors": priors})


# fastdet's op: its peer's framework, and how to call it
PEERS = {
    "task_aligned_assign": ("ultralytics", ultralytics),
    "dynamic_soft_label_assign": ("mmdet", soft_label),
    "atss_assign": ("mmdet", atss),
    "max_iou_assign": ("mmdet", max_iou),
}
