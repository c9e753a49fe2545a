"""A plain PyTorch twin of every op, with the same name and signature: the definition of its result."""

from fastdet.reference.anchors import anchor_grid
from fastdet.reference.candidates import candidate_masks
from fastdet.reference.dynamic_k import dynamic_k_match
from fastdet.reference.iou import box_iou
from fastdet.reference.nms import batched_nms, nms
from fastdet.reference.postprocess import postprocess
from fastdet.reference.simota import simota_assign
from fastdet.reference.soft_nms import soft_nms

__all__ = [
    "anchor_grid",
    "batched_nms",
    "box_iou",
    "candidate_masks",
    "dynamic_k_match",
    "nms",
    "postprocess",
    "simota_assign",
    "soft_nms",
]
