"""Exact CUDA and SIMD kernels for training and running object detectors."""

import pkgutil

# Inside a checkout this folder shadows the installed package, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from fastdet import losses, reference
from fastdet.backends import active_backends
from fastdet.contract.dynamic_k import Matches
from fastdet.contract.postprocess import Detections, ImageDetections
from fastdet.contract.simota import Assignment
from fastdet.ops.candidates import candidate_masks
from fastdet.ops.dynamic_k import dynamic_k_match
from fastdet.ops.iou import box_iou
from fastdet.ops.nms import batched_nms, nms
from fastdet.ops.postprocess import postprocess
from fastdet.ops.simota import simota_assign
from fastdet.ops.soft_nms import soft_nms
from fastdet.reference.anchors import anchor_grid

__all__ = [
    "Assignment",
    "Detections",
    "ImageDetections",
    "Matches",
    "active_backends",
    "anchor_grid",
    "batched_nms",
    "box_iou",
    "candidate_masks",
    "dynamic_k_match",
    "losses",
    "nms",
    "postprocess",
    "reference",
    "simota_assign",
    "soft_nms",
]
