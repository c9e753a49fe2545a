"""Each kernel beside the time that torch takes only to read and write as many bytes as any such kernel must."""

import functools

import pytest
import torch

import fastdet
from benchmarks.report import FLOOR
from tests import assigners, box_sets
from tests.inputs import in_float32


def calls(scene):
    """By name: the call, and the inputs that it cannot do without. Class scores count only where all are needed."""
    iou, labels = fastdet.box_iou(scene.gt_boxes, scene.pred_boxes), fastdet.simota_assign(*scene).labels
    scored = box_sets.clustered(30_000).to(iou.device), torch.rand(30_000, device=iou.device)
    found = {name: (*assigners.call_on(name, scene), [scene.pred_boxes]) for name in assigners.NAMES}
    found |= {name: (*found[name][:2], found[name][0][:1]) for name in ("atss_assign", "max_iou_assign")}
    passing = scene.pred_cls[scene.pred_obj.sigmoid() >= 0.01]
    return found | {
        "candidate_masks": ((scene.anchors, scene.gt_boxes), {}, [scene.anchors]),
        "dynamic_k_match": ((1 - iou, iou), {}, [iou, iou]),
        "box_iou": ((scene.gt_boxes, scene.pred_boxes), {}, [scene.pred_boxes]),
        "focal_loss": ((scene.pred_cls, labels), {}, [scene.pred_cls, labels]),
        "postprocess": (scene[:3], {"from_logits": True}, [scene.pred_obj, passing]),
        "nms": ((*scored, 0.5), {}, scored),
        "soft_nms": (scored, {}, scored),
    }


OTHERS = "candidate_masks", "dynamic_k_match", "box_iou", "focal_loss", "postprocess", "nms", "soft_nms"


@pytest.mark.parametrize("name", [*assigners.NAMES, *OTHERS])
def test_floor(race_together, real_scene, device, name):
    arguments, options, needed = calls(in_float32(real_scene).to(device))[name]
    run = functools.partial(getattr(fastdet.losses if name == "focal_loss" else fastdet, name), *arguments, **options)
    results = torch.utils._pytree.tree_leaves(run())
    read, written = (torch.ones(sum(own.nbytes for own in part) // 4, device=device) for part in (needed, results))
    runs = {FLOOR: lambda: (read.sum(), written.fill_(2)), "the kernel": run}
    race_together("Floors", name, runs, device=device)
