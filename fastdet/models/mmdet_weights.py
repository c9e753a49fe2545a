"""The weights of MMDetection's detectors, under this package's names."""

import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.losses.pyramid import STRIDES
from fastdet.models import mmdet_two_stage
from fastdet.models.mmdet_config import check_settings, read_config
from fastdet.models.official import renamed

_MODELS = {
    **{"RetinaHead": "retinanet", "FSAFHead": "fsaf-free", "FoveaHead": "foveabox"},
    **{"FCOSHead": "fcos", "ATSSHead": "atss", "VFNetHead": "vfnet"},
}


def _anchors(base_scale: int, scales: int, ratios: list[float], coder: str, units: list[float]) -> dict[str, Any]:
    sizes = {"octave_base_scale": base_scale, "scales_per_octave": scales}
    layout = {"strides": [*STRIDES], "ratios": ratios, "scales": None, "base_sizes": None, "centers": None}
    offsets = {"target_means": [0, 0, 0, 0], "target_stds": units}
    return {
        "anchor_generator": {"type": "AnchorGenerator", "center_offset": 0, "scale_major": True, **sizes, **layout},
        "bbox_coder": {"type": coder, "normalizer": 4, "add_ctr_clamp": False, "clip_border": True, **offsets},
        **{f"anchor_{key}": value for key, value in layout.items()} | sizes | offsets,  # as the oldest configs have it
    }


# What decides a model's detections.
_BACKBONE: dict[str, Any] = {"type": "ResNet", "dcn": None, "plugins": None, "deep_stem": False, "avg_down": False}
_BACKBONE |= {"strides": [1, 2, 2, 2], "dilations": [1, 1, 1, 1], "conv_cfg": None}
_NECK = {"type": "FPN", "out_channels": 256, "num_outs": 5, "norm_cfg": None, "act_cfg": None}
_NECK |= {"upsample_cfg": {"mode": "nearest"}}
_HEAD = {"strides": [*STRIDES], "feat_channels": 256, "stacked_convs": 4, "dcn_on_last_conv": False, "conv_cfg": None}
_HEAD |= {"norm_cfg": {"type": "GN", "num_groups": 32}, "loss_cls": {"use_sigmoid": True}}
_HEAD |= {"bbox_coder": {"type": "DistancePointBBoxCoder", "clip_border": True}, "cls_predictor_cfg": None}
_OWN_HEADS = {
    "retinanet": _anchors(4, 3, [0.5, 1, 2], "DeltaXYWHBBoxCoder", [1, 1, 1, 1]) | {"norm_cfg": None},
    "fsaf-free": _anchors(1, 1, [1], "TBLRBBoxCoder", [1, 1, 1, 1]) | {"norm_cfg": None},
    "foveabox": {"with_deform": False, "base_edge_list": [16, 32, 64, 128, 256], "norm_cfg": None},
    "fcos": {},
    "atss": _anchors(8, 1, [1], "DeltaXYWHBBoxCoder", [0.1, 0.1, 0.2, 0.2]),
    "vfnet": {
        "stacked_convs": 3,
        "use_atss": True,
        "bbox_norm_type": "reg_denom",
        "anchor_generator": {"center_offset": 0},
    },
}

# Applied in order.
_RENAMES = [
    (r"^backbone\.", "backbone.body."),
    (r"^neck\.lateral_convs\.(\d)\.conv\.", r"neck.laterals.\1."),
    (r"^neck\.fpn_convs\.(\d)\.conv\.", r"neck.outputs.\1."),
]
_ONE_STAGE_RENAMES = [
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


class Converted(NamedTuple):
    model: str
    options: dict[str, Any]
    classes: int
    class_names: list[str] | None
    tensors: dict[str, Tensor]
    iou_threshold: float | None


def convert(state: Mapping[str, Tensor], meta: Any) -> Converted:
    source = meta.get("cfg") or meta.get("config") if isinstance(meta, dict) else None
    if not isinstance(source, str):
        raise ValueError("it lacks MMDetection's config, which alone tells how its ResNet strides and normalises")
    try:
        config = read_config(source)
        model, tensors = config["model"], renamed(state, _RENAMES)
        test = model.get("test_cfg") or config.get("test_cfg") or {}
        if "roi_head" in model:
            (name, options), test = mmdet_two_stage.recognise(model), test.get("rcnn", {})
            options |= _resnet_options(model, first_level=0, p6_source=False, p7_after_relu=False)
            tensors = mmdet_two_stage.converted(tensors)
            classes = tensors["box_heads.0.cls.bias"].numel() - 1
        else:
            name, options = _recognise(model)
            tensors = _converted(tensors, name)
            classes = tensors["head.cls.bias"].numel() * 4 // tensors["head.reg.bias"].numel()
        tensors = _with_backbone_buffers(tensors, model.get("data_preprocessor") or config["img_norm_cfg"])
        if test.get("nms", {}).get("type", "nms") != "nms":
            logging.getLogger("fastdet").warning(
                "the checkpoint's config asks for %.40r, but fastdet runs plain NMS", test["nms"]["type"]
            )
        iou = test.get("nms", {}).get("iou_threshold") or test.get("nms", {}).get("iou_thr")
        names = (meta.get("dataset_meta") or {}).get("classes") or meta.get("CLASSES")
        names = list(map(str, names)) if isinstance(names, list | tuple) and len(names) == classes else None
        return Converted(name, options, classes, names, tensors, iou and float(iou))
    except (LookupError, TypeError, AttributeError, RuntimeError, ZeroDivisionError) as error:
        raise ValueError(f"its config or tensors are not as MMDetection writes them: {error!r}") from error


def _resnet_options(
    model: dict[str, Any], first_level: int, p6_source: str | bool, p7_after_relu: bool
) -> dict[str, Any]:
    backbone, neck = model["backbone"], model["neck"]
    check_settings("backbone", backbone, _BACKBONE)
    check_settings("neck", neck, _NECK | {"start_level": first_level})
    if neck.get("add_extra_convs") is not True:  # in older configs; the tensors' shapes then tell
        check_settings("neck", {"add_extra_convs": False} | neck, {"add_extra_convs": p6_source})
    check_settings("neck", {"relu_before_extra_convs": False} | neck, {"relu_before_extra_convs": p7_after_relu})
    return {"backbone": f"resnet{backbone['depth']}", "caffe": backbone.get("style") == "caffe"}


def _recognise(model: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    head = model.get("bbox_head", {})
    if not (name := _MODELS.get(head.get("type", ""))):
        kind = " with ".join(filter(None, (model.get("type"), head.get("type"))))
        raise ValueError(f"it is MMDetection's {kind}, which fastdet lacks; it reads {', '.join(_MODELS)}")
    p6_source = "on_output" if name in ("fcos", "atss", "vfnet") else "on_input"
    options = _resnet_options(model, first_level=1, p6_source=p6_source, p7_after_relu=name in ("fcos", "vfnet"))
    check_settings("bbox_head", head, _HEAD | _OWN_HEADS[name])
    if name == "fcos":
        options["improved"] = bool(head.get("norm_on_bbox"))
        check_settings("bbox_head", {"centerness_on_reg": False} | head, {"centerness_on_reg": options["improved"]})
    if name == "vfnet" and "regress_ranges" in head:
        check_settings(
            "bbox_head.regress_ranges", [high for _, high in head["regress_ranges"][:4]], [64, 128, 256, 512]
        )
    return "ghm" if name == "retinanet" and head.get("loss_cls", {}).get("type") == "GHMC" else name, options


def _converted(state: Mapping[str, Tensor], name: str) -> dict[str, Tensor]:
    tensors = {key: tensor for key, tensor in renamed(state, _ONE_STAGE_RENAMES).items() if not key.endswith(".edges")}
    for key in list(tensors):
        if scales := re.fullmatch(r"(.*scales)\.0\.scale", key):
            tensors[scales[1]] = torch.stack(
                [tensors.pop(f"{scales[1]}.{level}.scale") for level in range(len(STRIDES))]
            )
    for key, bins in ("class_counts", 30), ("box_counts", 10):  # only training uses them
        counts = tensors.pop(key, torch.zeros(0))
        tensors |= {key: counts if len(counts) == bins else torch.zeros(bins)} if name == "ghm" else {}
    for key in ("head.reg.weight", "head.reg.bias") if name == "fsaf-free" else ():
        tensors[key] = tensors[key][[2, 0, 3, 1]]  # from top, bottom, left, right
    return tensors


def _with_backbone_buffers(tensors: dict[str, Tensor], pixels: dict[str, Any]) -> dict[str, Tensor]:
    counters = (key.replace("running_mean", "num_batches_tracked") for key in tensors if key.endswith("running_mean"))
    tensors = dict.fromkeys(counters, torch.tensor(0)) | tensors  # Caffe's lack them
    statistics = {
        f"backbone.{key}": torch.tensor(pixels[key], dtype=torch.float32).view(3, 1, 1) for key in ("mean", "std")
    }
    if pixels.get("bgr_to_rgb") or pixels.get("to_rgb"):
        return tensors | statistics
    stem = "backbone.body.conv1.weight"  # ours sees RGB
    return tensors | {stem: tensors[stem].flip(1)} | {key: values.flip(0) for key, values in statistics.items()}
