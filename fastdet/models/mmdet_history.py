"""MMDetection's past: the spellings of older configs, and the models of 1.x, whose boxes mean something else."""

import re
from collections.abc import Mapping
from typing import Any

from fastdet.models.mmdet_config import Config, section

# Until March 2020, the parts of a RoI head were the model's own.
_ROI_PARTS = (
    *(f"{part}_{kind}" for part in ("bbox", "mask", "grid", "semantic") for kind in ("head", "roi_extractor")),
    *("shared_head", "mask_iou_head", "num_stages", "mask_info_flow", "semantic_fusion"),
)
_RENAMED_KEYS = {"out_size": "output_size", "iou_thr": "iou_threshold"}
# Until April 2020, a head held the settings of its anchors and its box coder itself.
_MOVED_KEYS = {
    **{f"anchor_{key}": ("anchor_generator", key) for key in ("scales", "ratios", "strides", "base_sizes")},
    **{key: ("anchor_generator", key) for key in ("octave_base_scale", "scales_per_octave")},
    **{key: ("bbox_coder", key) for key in ("target_means", "target_stds")},
}
VERSION_1_REFUSAL = (
    "it was trained by MMDetection 1.x, whose anchors, box coder and class order are not those of 2.0 and fastdet; "
    "fine-tune it in MMDetection 2.0 or later first, or take its successor from the model zoo"
)
_ZOO_VERSION, _COCO_CLASSES = "1.0rc1", 80


def in_todays_spelling(config: Config) -> Config:
    """Give the config's model as MMDetection 3 would write it."""
    # These were once beside the model, and still may be.
    model: Config = {key: config[key] for key in ("test_cfg", "data_preprocessor") if key in config}
    model |= {key: value for key, value in section(config, "model").items() if value is not None}
    if "rpn_head" in model and "roi_head" not in model:
        model["roi_head"] = {key: model.pop(key) for key in _ROI_PARTS if key in model}
    model = section(_respelt(model))
    neck = section(model, "neck")
    if neck.get("add_extra_convs") is True:
        neck["add_extra_convs"] = "on_input" if neck.get("extra_convs_on_inputs", True) else "on_output"
    if neck.get("activation"):
        neck["act_cfg"] = {"type": neck["activation"]}
    return model


def _respelt(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_respelt, value))
    if not isinstance(value, dict):
        return value
    found = {_RENAMED_KEYS.get(key, key): _respelt(own) for key, own in value.items()}
    if found.get("type") == "SharedFCBBoxHead":  # the tensors show how many layers it has
        found["type"] = "Shared2FCBBoxHead"
    for old, (part, key) in _MOVED_KEYS.items():
        if old in found and str(found.get("type")).endswith("Head"):
            found[part] = {key: found.pop(old)} | section(found, part)
    return found


def is_version_1(meta: Mapping[str, Any], stated_classes: object, classes: int) -> bool:
    """Tell by whether the config counts the background as a class.

    The version alone cannot tell: the models of 2.0 were trained on a branch that still called itself 1.x.
    """
    version = re.match(r"(\d{1,9})\.", str(meta.get("mmdet_version")))
    if stated_classes == classes or (version and int(version[1]) >= 2):
        return False
    return stated_classes == classes + 1 or version is not None


def may_be_of_the_2_0_zoo(meta: Mapping[str, Any], classes: int) -> bool:
    return str(meta.get("mmdet_version")).startswith(_ZOO_VERSION) and classes == _COCO_CLASSES
