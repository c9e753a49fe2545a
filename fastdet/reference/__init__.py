"""A plain PyTorch twin of every op, with the same name and signature: the definition of its result."""

from fastdet.reference.anchors import anchor_grid
from fastdet.reference.atss import atss_assign
from fastdet.reference.candidates import candidate_masks
from fastdet.reference.dynamic_k import dynamic_k_match
from fastdet.reference.iou import box_iou
from fastdet.reference.max_iou import max_iou_assign
from fastdet.reference.nms import batched_nms, nms
from fastdet.reference.ota import ota_assign
from fastdet.reference.postprocess import postprocess
from fastdet.reference.simota import simota_assign
from fastdet.reference.soft_label import dynamic_soft_label_assign
from fastdet.reference.soft_nms import soft_nms
from fastdet.reference.task_aligned import task_aligned_assign

__all__ = [
    "anchor_grid",
    "atss_assign",
    "batched_nms",
    "box_iou",
    "candidate_masks",
    "dynamic_k_match",
    "dynamic_soft_label_assign",
    "max_iou_assign",
    "nms",
    "ota_assign",
    "postprocess",
    "simota_assign",
    "soft_nms",
    "task_aligned_assign",
]
