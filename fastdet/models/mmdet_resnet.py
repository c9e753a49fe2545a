"""The ResNet and FPN of MMDetection's detectors, under this package's names."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fastdet.models.mmdet_config import Config, check_settings
from fastdet.models.mmdet_pipeline import Pixels
from fastdet.models.official import renamed

# By the third stage's convolutions in a block, and its blocks.
_DEPTHS = {(2, 2): 18, (2, 6): 34, (3, 6): 50, (3, 23): 101}

_BACKBONE: Config = {"type": "ResNet", "dcn": None, "plugins": None, "deep_stem": False, "avg_down": False}
_BACKBONE |= {"strides": [1, 2, 2, 2], "dilations": [1, 1, 1, 1], "conv_cfg": None, "norm_cfg": {"eps": 1e-5}}
_NECK = {"type": "FPN", "num_outs": 5, "norm_cfg": None, "act_cfg": None, "conv_cfg": None}
_NECK |= {"upsample_cfg": {"mode": "nearest"}}
_NECK_DEFAULTS = {"start_level": 0, "add_extra_convs": False, "relu_before_extra_convs": False}

_RENAMES = [
    (r"^backbone\.", "backbone.body."),
    (r"^neck\.lateral_convs\.(\d)\.conv\.", r"neck.laterals.\1."),
    (r"^neck\.fpn_convs\.(\d)\.conv\.", r"neck.outputs.\1."),
]


def options_of(state: Mapping[str, Tensor], model: Config, **neck: Any) -> dict[str, Any]:
    """`neck` is where the model's FPN differs from the default one."""
    check_settings("backbone", model["backbone"], _BACKBONE)
    check_settings("neck", model.get("neck"), _NECK)
    check_settings("neck", _NECK_DEFAULTS | model["neck"], _NECK_DEFAULTS | neck)
    blocks = len({key.split(".")[2] for key in state if key.startswith("backbone.layer3.")})
    convolutions = 3 if "backbone.layer3.0.conv3.weight" in state else 2
    if not (depth := _DEPTHS.get((convolutions, blocks))):
        raise ValueError(f"its ResNet has {blocks} blocks in its third stage; fastdet has ResNet-18, 34, 50 and 101")
    return {"backbone": f"resnet{depth}", "caffe": model["backbone"].get("style") == "caffe"}


def converted(state: Mapping[str, Tensor], pixels: Pixels) -> dict[str, Tensor]:
    """The heads' tensors keep their names."""
    tensors = renamed(state, _RENAMES) | pixels.statistics()
    if not pixels.is_rgb:  # ours sees RGB
        tensors["backbone.body.conv1.weight"] = tensors["backbone.body.conv1.weight"].flip(1)
    return tensors
