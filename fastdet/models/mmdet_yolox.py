"""MMDetection's YOLOX, which is Megvii's under other names."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fastdet.models import official
from fastdet.models.mmdet_config import Config, check_settings, section
from fastdet.models.mmdet_pipeline import Pixels

_STEM = "backbone.stem.conv.conv.weight"
_ACTIVATIONS = {"Swish": "silu", "SiLU": "silu", "ReLU": "relu", "LeakyReLU": "lrelu"}
_PARTS: dict[str, Config] = {
    "backbone": {"type": "CSPDarknet", "arch": "P5", "arch_ovewrite": None, "spp_kernal_sizes": [5, 9, 13]},
    "neck": {"type": "YOLOXPAFPN", "upsample_cfg": {"mode": "nearest"}},
    "bbox_head": {"type": "YOLOXHead", "strides": [8, 16, 32]},
}
_NECK = {
    **{"reduce_layers.0": "reduce5", "top_down_blocks.0": "merge4", "reduce_layers.1": "reduce4"},
    **{"top_down_blocks.1": "out3", "downsamples.0": "shrink3", "bottom_up_blocks.0": "out4"},
    **{"downsamples.1": "shrink4", "bottom_up_blocks.1": "out5"},
}
_LAYERS = {
    **{"main_conv": "enter", "short_conv": "bypass", "final_conv": "join"},
    **{"depthwise_conv": "0", "pointwise_conv": "1", "bn": "norm"},
}
# Applied in order.
_RENAMES = [
    (r"^backbone\.stem\.conv\.", "backbone.stages.0.0."),
    (r"^backbone\.stage(\d)\.", r"backbone.stages.\1."),
    (r"^neck\.out_convs\.(\d)\.", r"head.levels.\1.stem."),
    *((rf"^neck\.{theirs}\.", f"neck.{ours}.") for theirs, ours in _NECK.items()),
    (r"^bbox_head\.multi_level_(cls|reg)_convs\.(\d)\.", r"head.levels.\2.\1_tower."),
    (r"^bbox_head\.multi_level_conv_(cls|reg|obj)\.(\d)\.", r"head.levels.\2.\1."),
    (r"\.conv1\.", ".reduce."),
    (r"(\.blocks\.\d+)\.conv2\.", r"\1.expand."),
    (r"\.conv2\.", ".join."),  # the pyramid pool's
    *((rf"\.{theirs}\.", f".{ours}.") for theirs, ours in _LAYERS.items()),
]


def recognise(state: Mapping[str, Tensor], model: Config) -> tuple[str, int] | None:
    """Give the model's name and its number of classes."""
    if _STEM not in state or "bbox_head.multi_level_conv_obj.0.bias" not in state:
        return None
    return official.convert(official.renamed(state, _RENAMES))[:2]


def options_of(name: str, state: Mapping[str, Tensor], model: Config) -> dict[str, Any]:
    activations = set()
    for part, expected in _PARTS.items():
        settings = section(model, part)
        check_settings(part, settings, expected | {"conv_cfg": None})
        # One that is given at all has PyTorch's defaults, not YOLOX's.
        if "norm_cfg" in settings:
            check_settings(f"{part}.norm_cfg.eps", section(settings, "norm_cfg").get("eps", 1e-5), 1e-3)
        activations.add(_activation(f"{part}.act_cfg", settings.get("act_cfg", {"type": "Swish"})))
    if len(activations) > 1:
        raise ValueError(f"fastdet lacks this variant: its parts mix the activations {', '.join(sorted(activations))}")
    return {} if activations == {"silu"} else {"activation": activations.pop()}


def _activation(where: str, settings: Any) -> str:
    if not (name := _ACTIVATIONS.get(str(section(settings).get("type")))):
        raise ValueError(f"fastdet lacks this variant: its {where} is {settings!r:.200}, not {', '.join(_ACTIVATIONS)}")
    if name == "lrelu":
        check_settings(f"{where}.negative_slope", settings.get("negative_slope", 0.01), 0.1)
    return name


def converted(name: str, state: Mapping[str, Tensor], pixels: Pixels) -> dict[str, Tensor]:
    """Ours sees RGB if it normalises, as MMDetection's did at first, and otherwise BGR."""
    normalises = pixels.mean != [0] * 3 or pixels.std != [1] * 3
    if pixels.is_rgb != normalises:  # the stem has three colours for each of four pixels
        state = {**state, _STEM: state[_STEM].unflatten(1, (4, 3)).flip(2).flatten(1, 2)}
    return official.renamed(state, _RENAMES) | (pixels.statistics() if normalises else {})
