"""MMDetection's two-stage detectors."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastdet.losses.masks import STUFF_CLASSES
from fastdet.losses.rpn import STRIDES
from fastdet.models import mmdet_resnet
from fastdet.models.mmdet_config import Config, check_settings, section
from fastdet.models.mmdet_history import VERSION_1_REFUSAL
from fastdet.models.mmdet_pipeline import Pixels
from fastdet.models.official import renamed
from fastdet.models.pooling import FINEST_SCALE
from fastdet.models.rcnn import CASCADE, PREDICTED_PROPOSALS
from fastdet.models.roi_heads import BOX_SIDE, MASK_SIDE

_ROI_HEAD_TYPES = {
    **dict.fromkeys(("faster-rcnn", "mask-rcnn"), "StandardRoIHead"),
    **dict.fromkeys(("cascade-rcnn", "cascade-mask-rcnn"), "CascadeRoIHead"),
    **{"grid-rcnn": "GridRoIHead", "htc": "HybridTaskCascadeRoIHead"},
}


def _coder(shift: float, ratio: float) -> dict[str, Any]:
    offsets = {"target_means": [0, 0, 0, 0], "target_stds": [shift, shift, ratio, ratio]}
    return {"type": "DeltaXYWHBBoxCoder", "add_ctr_clamp": False, "clip_border": True, **offsets}


def _extractor(side: int, strides: tuple[int, ...] = STRIDES[:-1]) -> dict[str, Any]:
    layer = {"type": "RoIAlign", "output_size": side, "sampling_ratio": 0, "aligned": True, "pool_mode": "avg"}
    levels = {"featmap_strides": [*strides], "finest_scale": FINEST_SCALE}
    return {"type": "SingleRoIExtractor", "roi_layer": layer, **levels}


# What decides a model's detections, and does not show in its tensors' shapes.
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
    (r"^roi_head\.", ""),  # which the oldest lack
    (r"^b?(box|mask)_head\.(\d)\.", r"\1_heads.\2."),
    (r"^b?(box|mask)_head\.", r"\1_heads.0."),
    (r"^(semantic|grid)_head\.", r"\1."),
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


def recognise(state: Mapping[str, Tensor], model: Config) -> tuple[str, int] | None:
    """Give the model's name and its number of classes."""
    tensors = renamed(state, _RENAMES)
    if "rpn.cls.bias" not in tensors or (cls := tensors.get("box_heads.0.cls.bias")) is None:
        return None
    if tensors.get("box_heads.0.reg.bias", cls[:0]).numel() == 4 * cls.numel():  # a box for the background too
        raise ValueError(VERSION_1_REFUSAL)
    has_masks = "mask_heads.0.upsample.bias" in tensors
    if "grid.convs.0.0.weight" in tensors:
        name = "grid-rcnn"
    elif "mask_heads.1.inherit.0.bias" in tensors:
        name = "htc"
    elif "box_heads.1.cls.bias" in tensors:
        name = "cascade-mask-rcnn" if has_masks else "cascade-rcnn"
    else:
        name = "mask-rcnn" if has_masks else "faster-rcnn"
    return name, cls.numel() - 1


def options_of(name: str, state: Mapping[str, Tensor], model: Config) -> dict[str, Any]:
    head = {key: value for key, value in section(model, "roi_head").items() if value is not None}
    check_settings("rpn_head", model.get("rpn_head"), _RPN)
    check_settings("roi_head", head, {"type": _ROI_HEAD_TYPES[name]} | _ROI_HEAD)
    is_cascade = "Cascade" in _ROI_HEAD_TYPES[name]
    for settings, stage in zip(stages_of(model, "bbox_head"), CASCADE, strict=False):
        regression = {"bbox_coder": _coder(*stage.units), "reg_class_agnostic": is_cascade}
        check_settings("roi_head.bbox_head", settings, _BOX_HEAD | regression)
    for settings in stages_of(model, "mask_head"):
        kind = "HTCMaskHead" if name == "htc" else "FCNMaskHead"
        check_settings("roi_head.mask_head", settings, {"type": kind} | _MASK_HEAD)
    options = mmdet_resnet.options_of(state, model)
    if name == "htc":
        options["semantic"] = "stuff" if any("semantic_head." in key for key in state) else "none"
    return options


def stages_of(model: Config, part: str) -> list[Any]:
    """One config may stand for all the stages."""
    settings = section(model, "roi_head").get(part) or []
    return settings if isinstance(settings, list) else [settings]


def notes_on(model: Config) -> list[str]:
    """Tell of settings that change the detections only a little, and that fastdet has fixed."""
    proposals, rois = section(model, "test_cfg", "rpn"), section(model, "test_cfg", "rcnn")
    # The zoo's older files may ask for a fixed number of samples, and MMDetection's own configs run them without.
    samples = section(model, "roi_head", "bbox_roi_extractor", "roi_layer").get("sample_num")
    stated_and_ours = {
        "RoIAlign's sample_num": (samples, 0),
        "the number of proposals": (proposals.get("max_per_img", proposals.get("max_num")), PREDICTED_PROPOSALS),
        "the proposals' NMS": (section(proposals, "nms").get("iou_threshold", proposals.get("nms_thr")), 0.7),
        "mask_thr_binary": (rois.get("mask_thr_binary"), 0.5),
    }
    return [
        f"its config sets {setting} to {stated!r:.40}, but fastdet takes {ours}, as MMDetection's own configs do"
        for setting, (stated, ours) in stated_and_ours.items()
        if stated not in (None, ours)
    ]


def converted(name: str, state: Mapping[str, Tensor], pixels: Pixels) -> dict[str, Tensor]:
    tensors, edges = {}, defaultdict(list)
    for key, tensor in sorted(renamed(mmdet_resnet.converted(state, pixels), _RENAMES).items()):
        if key.startswith("mask_heads.0.inherit."):  # older HTCs have it, though the first stage inherits nothing
            continue
        if edge := re.fullmatch(r"(grid\.\w+_order)\.\d\.\d(\..+)", key):
            edges[edge[1] + edge[2]].append(tensor)
        elif re.match(r"box_heads\.\d\.reg\.", key):  # from each class's four rows to each side's classes
            tensors[key] = tensor.unflatten(0, (-1, 4)).transpose(0, 1).flatten(0, 1)
        else:
            tensors[key] = tensor.flatten(1) if re.match(r"mask_heads\.\d\.cls\.weight", key) else tensor
    return tensors | {key: torch.cat(parts) for key, parts in edges.items()}
