"""Exact CUDA and SIMD kernels for training and running object detectors."""

import importlib
import pkgutil
from types import ModuleType

# Inside a checkout this folder shadows the installed package, which holds the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from fastdet import losses, reference
from fastdet.backends import active_backends
from fastdet.contract.assignment import Assignment
from fastdet.contract.dynamic_k import Matches
from fastdet.contract.max_iou import IouAssignment
from fastdet.contract.postprocess import Detections, ImageDetections
from fastdet.contract.task_aligned import AlignedAssignment
from fastdet.integrations.patching import Patch, patch
from fastdet.integrations.recognition import UnknownVersionError
from fastdet.ops.atss import atss_assign
from fastdet.ops.candidates import candidate_masks
from fastdet.ops.dynamic_k import dynamic_k_match
from fastdet.ops.iou import box_iou
from fastdet.ops.max_iou import max_iou_assign
from fastdet.ops.nms import batched_nms, nms
from fastdet.ops.ota import ota_assign
from fastdet.ops.postprocess import postprocess
from fastdet.ops.simota import simota_assign
from fastdet.ops.soft_label import dynamic_soft_label_assign
from fastdet.ops.soft_nms import soft_nms
from fastdet.ops.task_aligned import task_aligned_assign
from fastdet.reference.anchors import anchor_grid

__all__ = [
    "AlignedAssignment",
    "Assignment",
    "Detections",
    "ImageDetections",
    "IouAssignment",
    "Matches",
    "Patch",
    "UnknownVersionError",
    "active_backends",
    "anchor_grid",
    "atss_assign",
    "batched_nms",
    "box_iou",
    "candidate_masks",
    "dynamic_k_match",
    "dynamic_soft_label_assign",
    "losses",
    "max_iou_assign",
    "nms",
    "ota_assign",
    "patch",
    "postprocess",
    "reference",
    "simota_assign",
    "soft_nms",
    "task_aligned_assign",
]


def __getattr__(name: str) -> ModuleType:
    """The optional layers load on first use."""
    if name not in ("data", "engine", "models"):
        raise AttributeError(f"module 'fastdet' has no attribute {name!r}")
    return importlib.import_module(f"fastdet.{name}")
