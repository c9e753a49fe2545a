"""One small, valid call of each kernel op, for the tests that treat all ops alike."""

from typing import NamedTuple

import torch

import fastdet
from fastdet import scenes


class Call(NamedTuple):
    name: str
    tensors: tuple
    options: dict
    op_options: tuple  # what torch.ops.fastdet.<name> takes after the tensors

    def run(self, *tensors, module=fastdet):
        return getattr(module, self.name)(*(tensors or self.tensors), **self.options)


def example(name, *, device="cpu", boxes=5, size=96, seed=0):
    scene = scenes.generate(images=2, size=size, classes=3, boxes=boxes, seed=seed).to(device)
    iou = fastdet.reference.box_iou(scene.gt_boxes, scene.pred_boxes)
    simota_options = None, "xyxy", True, "center", 1.5, 10, 3.0, 1.0
    calls = {
        "box_iou": ((scene.gt_boxes, scene.pred_boxes), {"kind": "giou"}, ("giou", False, "xyxy")),
        "candidate_masks": ((scene.anchors, scene.gt_boxes), {}, (2.5, "xyxy")),
        "dynamic_k_match": ((1 - iou, iou), {}, (None, 10)),
        "simota_assign": (tuple(scene), {"candidates": "center"}, simota_options),
    }
    return Call(name, *calls[name])


NAMES = [name for name in fastdet.reference.__all__ if hasattr(torch.ops.fastdet, name)]
