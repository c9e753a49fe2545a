"""One small, valid call of each kernel op, for the tests that treat all ops alike."""

from typing import NamedTuple

import torch

import fastdet
from fastdet import scenes
from tests.assigners import anchor_boxes


class Call(NamedTuple):
    name: str
    tensors: tuple
    options: dict
    op_arguments: tuple  # what the registered op takes after the tensors

    @property
    def op(self):
        return getattr(torch.ops.fastdet, self.name.removeprefix("batched_"))

    def run(self, *tensors, module=fastdet):
        tensors = tensors or self.tensors
        return getattr(module, self.name)(*tensors, **self.options_for(tensors))

    def options_for(self, tensors):
        anchors = tensors[0].shape[0]
        return {"level_sizes": [anchors - anchors // 4, anchors // 4]} if self.name == "atss_assign" else self.options


def example(name, *, device="cpu", boxes=5, size=96, seed=0):
    scene = scenes.generate(images=2, size=size, classes=3, boxes=boxes, seed=seed).to(device)
    iou = fastdet.reference.box_iou(scene.gt_boxes, scene.pred_boxes)
    simota_options = None, "xyxy", True, "center", 1.5, 10, 3.0, 1.0
    scored = scene.pred_boxes[0], scene.pred_obj[0].sigmoid()
    predicted, anchored = (*scene[:2], *scene[3:]), (anchor_boxes(scene.anchors, 3), *scene[4:])
    calls = {
        "nms": (scored, {"iou_threshold": 0.3}, (None, 0.3, "iou")),
        "batched_nms": ((*scored, scene.pred_cls[0].argmax(-1)), {"iou_threshold": 0.3}, (0.3, "diou")),
        "soft_nms": (scored, {}, ("linear", 0.5, 0.3, 1e-3)),
        "postprocess": (
            scene[:3],
            {"from_logits": True, "score_threshold": 1e-3, "classes": (0, 2)},
            (True, 1e-3, 0.5, 9, False, True, [1], "xyxy"),
        ),
        "box_iou": ((scene.gt_boxes, scene.pred_boxes), {"kind": "giou"}, ("giou", False, "xyxy")),
        "candidate_masks": ((scene.anchors, scene.gt_boxes), {}, (2.5, "xyxy")),
        "dynamic_k_match": ((1 - iou, iou), {}, (None, 10)),
        "simota_assign": (tuple(scene), {"candidates": "center"}, simota_options),
        "task_aligned_assign": (predicted, {"final_topk": 4}, ("xyxy", True, 10, 0.5, 6.0, 16.0, None)),
        "dynamic_soft_label_assign": (predicted, {}, (None, "xyxy", 3.0, 13, 3.0)),
        "atss_assign": (anchored, {}, (None, "xyxy", [len(scene.anchors) - 5, 5], 9)),
        "max_iou_assign": (anchored, {"positive_iou": 0.2}, (None, "xyxy", 0.5, 0.0, 0.4, 0.0, True)),
    }
    return Call(name, *calls[name])


NAMES = [
    name for name in fastdet.reference.__all__ if name not in ("anchor_grid", "ota_assign")
]  # those have no kernels
NEVER_WAITING = [name for name in NAMES if not name.endswith("nms")]
