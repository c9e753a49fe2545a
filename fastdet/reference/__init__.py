"""A plain PyTorch twin of every op, with the same name and signature: the definition of its result."""

from fastdet.reference.anchors import anchor_grid
from fastdet.reference.candidates import candidate_masks
from fastdet.reference.dynamic_k import dynamic_k_match
from fastdet.reference.iou import box_iou
from fastdet.reference.simota import simota_assign

__all__ = ["anchor_grid", "box_iou", "candidate_masks", "dynamic_k_match", "simota_assign"]
