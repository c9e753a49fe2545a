"""The heads of MMDetection's two-stage detectors, under this package's names."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastdet.losses.masks import STUFF_CLASSES
from fastdet.losses.rpn import STRIDES
from fastdet.models.mmdet_config import check_settings
from fastdet.models.official import renamed
from fastdet.models.pooling import FINEST_SCALE
from fastdet.models.rcnn import CASCADE
from fastdet.models.roi_heads import BOX_SIDE, MASK_SIDE

# Each RoI head's model, without masks and with them.
_MODELS = {
    "StandardRoIHead": ("faster-rcnn", "mask-rcnn"),
    "CascadeRoIHead": ("cascade-rcnn", "cascade-mask-rcnn"),
    "GridRoIHead": ("grid-rcnn", None),
    "HybridTaskCascadeRoIHead": (None, "htc"),
}


def _coder(shift: float, ratio: float) -> dict[str, Any]:
    offsets = {"target_means": [0, 0, 0, 0], "target_stds": [shift, shift, ratio, ratio]}
    return {"type": "DeltaXYWHBBoxCoder", "add_ctr_clamp": False, "clip_border": True, **offsets}


def _extractor(side: int, strides: tuple[int, ...] = STRIDES[:-1]) -> dict[str, Any]:
    layer = {"type": "RoIAlign", "output_size": side, "sampling_ratio": 0, "aligned": True, "pool_mode": "avg"}
    layer |= {"out_size": side, "sample_num": 0}  # as older configs have it
    levels = {"featmap_strides": [*strides], "finest_scale": FINEST_SCALE}
    return {"type": "SingleRoIExtractor", "roi_layer": layer, **levels}


# What decides a model's detections.
_ANCHORS = {"type": "AnchorGenerator", "scales": [8], "ratios": [0.5, 1, 2], "strides": [*STRIDES], "center_offset": 0}
_ANCHORS |= {"octave_base_scale": None, "base_sizes": None, "centers": None}
_RPN = {"type": "RPNHead", "num_convs": 1, "anchor_generator": _ANCHORS, "bbox_coder": _coder(1, 1)}
_RPN |= {"loss_cls": {"use_sigmoid": True}}
_PLAIN = {"num_convs": 4, "norm_cfg": None, "conv_cfg": None}
_ROI_HEAD = {
    "bbox_roi_extractor": _extractor(BOX_SIDE),
    **{f"{part}_roi_extractor": _extractor(MASK_SIDE) for part in ("mask", "grid")},
    **{"semantic_roi_extractor": _extractor(MASK_SIDE, (8,)), "semantic_fusion": ["bbox", "mask"]},
    **{"shared_head": None, "mask_info_flow": True, "num_stages": len(CASCADE)},
    "semantic_head": {"type": "FusedSemanticHead", "fusion_level": 1, "num_classes": STUFF_CLASSES, **_PLAIN},
    "grid_head": {"type": "GridHead", "grid_points": 9, "num_convs": 8, "norm_cfg": {"type": "GN", "num_groups": 36}},
}
_BOX_HEAD: dict[str, Any] = {"type": "Shared2FCBBoxHead", "norm_cfg": None, "with_avg_pool": False}
_BOX_HEAD |= {"loss_cls": {"type": "CrossEntropyLoss", "use_sigmoid": False}, "cls_predictor_cfg": {"type": "Linear"}}
_MASK_HEAD = {"class_agnostic": False, "upsample_cfg": {"type": "deconv"}, "predictor_cfg": {"type": "Conv"}, **_PLAIN}

_RENAMES = [
    (r"^rpn_head\.rpn_", "rpn."),
    (r"^roi_head\.b?(box|mask)_head\.(\d)\.", r"\1_heads.\2."),
    (r"^roi_head\.b?(box|mask)_head\.", r"\1_heads.0."),
    (r"^roi_head\.(semantic|grid)_head\.", r"\1."),
    (r"\.shared_fcs\.", ".fcs."),
    (r"\.fc_(cls|reg)\.", r".\1."),
    (r"^semantic\.conv_logits\.", "semantic.cls.stuff."),
    (r"\.conv_logits\.", ".cls."),
    (r"\.conv_res\.conv\.", ".inherit.0."),
    (r"\.conv_embedding\.conv\.", ".embedding.0."),
    (r"\.lateral_convs\.(\d)\.conv\.", r".laterals.\1.0."),
    (r"\.convs\.(\d)\.conv\.", r".convs.\1.0."),
    (r"\.convs\.(\d)\.gn\.", r".convs.\1.1."),
    (r"^grid\.deconv1\.", "grid.heat_maps.0."),
    (r"^grid\.norm1\.", "grid.heat_maps.1."),
    (r"^grid\.deconv2\.", "grid.heat_maps.3."),
    (r"^grid\.forder_trans\.", "grid.first_order."),
    (r"^grid\.sorder_trans\.", "grid.second_order."),
]


def recognise(model: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    head = model["roi_head"]
    if not (name := _MODELS.get(head["type"], (None, None))[bool(head.get("mask_head"))]):
        kind = f"{model.get('type')} with {head['type']}"
        raise ValueError(f"it is MMDetection's {kind}, which fastdet lacks; it reads {', '.join(_MODELS)}")
    check_settings("rpn_head", model.get("rpn_head"), _RPN)
    check_settings("roi_head", {key: value for key, value in head.items() if value is not None}, _ROI_HEAD)
    is_cascade = "Cascade" in head["type"]
    for own, stage in zip(_each(head["bbox_head"]), CASCADE, strict=False):
        regression = {"bbox_coder": _coder(*stage.units), "reg_class_agnostic": is_cascade}
        check_settings("roi_head.bbox_head", own, _BOX_HEAD | regression)
    for own in _each(head.get("mask_head") or []):
        check_settings(
            "roi_head.mask_head", own, {"type": "HTCMaskHead" if name == "htc" else "FCNMaskHead"} | _MASK_HEAD
        )
    return name, {"semantic": "stuff" if head.get("semantic_head") else "none"} if name == "htc" else {}


def _each(heads: Any) -> list[Any]:
    return heads if isinstance(heads, list) else [heads]


def converted(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors, edges = {}, defaultdict(list)
    for key, tensor in sorted(renamed(state, _RENAMES).items()):
        if edge := re.fullmatch(r"(grid\.\w+_order)\.\d\.\d(\..+)", key):
            edges[edge[1] + edge[2]].append(tensor)
        elif re.match(r"box_heads\.\d\.reg\.", key):  # from each class's four rows to each side's classes
            tensors[key] = tensor.unflatten(0, (-1, 4)).transpose(0, 1).flatten(0, 1)
        else:
            tensors[key] = tensor.flatten(1) if re.match(r"mask_heads\.\d\.cls\.weight", key) else tensor
    return tensors | {key: torch.cat(parts) for key, parts in edges.items()}
