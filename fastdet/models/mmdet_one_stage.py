"""MMDetection's one-stage detectors on a ResNet."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fastdet.losses.pyramid import STRIDES
from fastdet.models import mmdet_resnet
from fastdet.models.mmdet_config import Config, check_settings, section
from fastdet.models.mmdet_pipeline import Pixels
from fastdet.models.official import renamed


def _anchors(base_scale: int, scales: int, ratios: list[float], coder: str, stds: list[float]) -> Config:
    sizes = {"octave_base_scale": base_scale, "scales_per_octave": scales}
    layout = {"strides": [*STRIDES], "ratios": ratios, "scales": None, "base_sizes": None, "centers": None}
    offsets = {"target_means": [0, 0, 0, 0], "target_stds": stds}
    return {
        "anchor_generator": {"type": "AnchorGenerator", "center_offset": 0, "scale_major": True, **sizes, **layout},
        "bbox_coder": {"type": coder, "normalizer": 4, "add_ctr_clamp": False, "clip_border": True, **offsets},
    }


# What decides a model's detections, and does not show in its tensors' shapes.
_HEAD: Config = {"strides": [*STRIDES], "dcn_on_last_conv": False, "conv_cfg": None, "cls_predictor_cfg": None}
_HEAD |= {"norm_cfg": None, "loss_cls": {"use_sigmoid": True}}
_HEAD |= {"bbox_coder": {"type": "DistancePointBBoxCoder", "clip_border": True}}
_GROUP_NORM = {"norm_cfg": {"type": "GN", "num_groups": 32}}
_HEADS: dict[str, Config] = {
    "retinanet": {"type": "RetinaHead", **_anchors(4, 3, [0.5, 1, 2], "DeltaXYWHBBoxCoder", [1, 1, 1, 1])},
    "fsaf-free": {"type": "FSAFHead", **_anchors(1, 1, [1], "TBLRBBoxCoder", [1, 1, 1, 1])},
    "foveabox": {"type": "FoveaHead", "with_deform": False, "base_edge_list": [16, 32, 64, 128, 256]},
    "fcos": {"type": "FCOSHead", **_GROUP_NORM},
    "atss": {"type": "ATSSHead", **_GROUP_NORM, **_anchors(8, 1, [1], "DeltaXYWHBBoxCoder", [0.1, 0.1, 0.2, 0.2])},
    "vfnet": {
        **{"type": "VFNetHead", **_GROUP_NORM, "use_atss": True, "bbox_norm_type": "reg_denom"},
        "anchor_generator": {"center_offset": 0},
        "regress_ranges": [[-1, 64], [64, 128], [128, 256], [256, 512]],
    },
}

# Applied in order.
_RENAMES = [
    (r"^neck\.outputs\.3\.", "neck.p6."),
    (r"^neck\.outputs\.4\.", "neck.p7."),
    (r"^bbox_head\.loss_cls\.acc_sum", "class_counts"),
    (r"^bbox_head\.loss_bbox\.acc_sum", "box_counts"),
    (r"^bbox_head\.", "head."),
    (r"\.vfnet_reg_conv\.", ".first_convs.0."),
    (r"_convs\.(\d)\.conv\.", r"_tower.\1.0."),
    (r"_convs\.(\d)\.gn\.", r"_tower.\1.1."),
    (r"\.vfnet_(cls|reg)(_refine)?_dconv\.", r".\1_star."),
    (r"\.vfnet_reg_refine\.", ".refine."),
    (r"\.scales_refine\.", ".refine_scales."),
    (r"^head\.[a-z]+_centerness\.", "head.quality."),
    (r"^head\.[a-z]+_(cls|reg)\.", r"head.\1."),
]


def recognise(state: Mapping[str, Tensor], model: Config) -> tuple[str, int] | None:
    """Give the model's name and its number of classes. FCOS and FoveaBox once named their predictors as the rest do."""
    for prefix in "retina", "atss", "vfnet", "fcos", "fovea", "conv":
        if (cls := state.get(f"bbox_head.{prefix}_cls.bias")) is None:
            continue
        anchors = max(state[f"bbox_head.{prefix}_reg.bias"].numel() // 4, 1)
        if prefix == "retina":
            is_ghm = section(model, "bbox_head", "loss_cls").get("type") == "GHMC"
            is_free = anchors == 1 and section(model, "bbox_head").get("type") != "RetinaHead"
            name = "fsaf-free" if is_free else "ghm" if is_ghm else "retinanet"
        elif prefix in ("atss", "vfnet"):
            name = prefix
        else:
            name = "fcos" if f"bbox_head.{prefix}_centerness.bias" in state else "foveabox"
        return name, cls.numel() // anchors
    return None


def options_of(name: str, state: Mapping[str, Tensor], model: Config) -> dict[str, Any]:
    head = dict(section(model, "bbox_head"))
    if isinstance(ranges := head.get("regress_ranges"), list):
        head["regress_ranges"] = ranges[:-1]  # the last ends at some infinity
    check_settings("bbox_head", head, _HEAD | _HEADS["retinanet" if name == "ghm" else name])
    options = mmdet_resnet.options_of(
        state,
        model,
        start_level=1,
        add_extra_convs="on_output" if name in ("fcos", "atss", "vfnet") else "on_input",
        relu_before_extra_convs=name in ("fcos", "vfnet"),
    )
    if name == "fcos":
        options["improved"] = bool(head.get("norm_on_bbox"))
        check_settings("bbox_head.centerness_on_reg", head.get("centerness_on_reg", False), options["improved"])
    return options


def converted(name: str, state: Mapping[str, Tensor], pixels: Pixels) -> dict[str, Tensor]:
    tensors = renamed(mmdet_resnet.converted(state, pixels), _RENAMES)
    tensors = {key: tensor for key, tensor in tensors.items() if not key.endswith(".edges")}
    for key in list(tensors):
        if scales := re.fullmatch(r"(.*scales)\.0\.scale", key):
            levels = [tensors.pop(f"{scales[1]}.{level}.scale") for level in range(len(STRIDES))]
            tensors[scales[1]] = torch.stack(levels)
    for key, bins in ("class_counts", 30), ("box_counts", 10):  # only GHM's training uses them
        counts = tensors.pop(key, torch.zeros(0))
        if name == "ghm":
            tensors[key] = counts if counts.shape == (bins,) else torch.zeros(bins)
    if name == "fsaf-free":
        for key in "head.reg.weight", "head.reg.bias":
            tensors[key] = tensors[key][[2, 0, 3, 1]]  # from top, bottom, left, right
    return tensors
