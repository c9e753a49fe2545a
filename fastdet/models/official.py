"""The weights of Megvii's YOLOX, under this package's names."""

import re
from collections.abc import Mapping, Sequence

from torch import Tensor

RELEASE = "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0"
FILES = {
    f"yolox-{name}": f"yolox_{name.removesuffix('53')}.pth"
    for name in ("nano", "tiny", "s", "m", "l", "x", "darknet53")
}

COCO_CLASSES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat", "traffic light",
    "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow",
    "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee", "skis",
    "snowboard", "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard",
    "tennis racket", "bottle", "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple", "sandwich",
    "orange", "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch", "potted plant", "bed",
    "dining table", "toilet", "tv", "laptop", "mouse", "remote", "keyboard", "cell phone", "microwave", "oven",
    "toaster", "sink", "refrigerator", "book", "clock", "vase", "scissors", "teddy bear", "hair drier",
    "toothbrush",
)  # fmt: skip

_STEM = "backbone.stages.0.0."
_BY_STEM_WIDTH = {16: "yolox-nano", 24: "yolox-tiny", 32: "yolox-s", 48: "yolox-m", 64: "yolox-l", 80: "yolox-x"}
_NECK = {
    **{"lateral_conv0": "reduce5", "C3_p4": "merge4", "reduce_conv1": "reduce4", "C3_p3": "out3"},
    **{"bu_conv2": "shrink3", "C3_n3": "out4", "bu_conv1": "shrink4", "C3_n4": "out5"},
    **{"out1_cbl": "reduce5", "out1": "out4", "out2_cbl": "reduce4", "out2": "out3"},
}
_HEAD = {
    "stems": "stem",
    "cls_convs": "cls_tower",
    "reg_convs": "reg_tower",
    "cls_preds": "cls",
    "reg_preds": "reg",
    "obj_preds": "obj",
}
# Applied in order.
_RENAMES = [
    (r"^backbone\.backbone\.stem\.conv\.", _STEM),
    (r"^backbone\.backbone\.stem\.", "backbone.stages.0."),
    *((rf"^backbone\.backbone\.dark{stage + 1}\.", f"backbone.stages.{stage}.") for stage in range(1, 5)),
    *((rf"^backbone\.{theirs}\.", f"neck.{ours}.") for theirs, ours in _NECK.items()),
    *((rf"^head\.{theirs}\.(\d)\.", rf"head.levels.\1.{ours}.") for theirs, ours in _HEAD.items()),
    (r"(\.m\.\d+\.conv|\.layer)1\.", r"\1:reduce."),  # a bottleneck
    (r"(\.m\.\d+\.conv|\.layer)2\.", r"\1:expand."),
    (r"\.(conv|layer):", "."),
    (r"(stages\.4\.[17])\.conv1\.", r"\1.reduce."),  # the pyramid pool
    (r"(stages\.4\.[17])\.conv2\.", r"\1.join."),
    *(
        (rf"\.{theirs}\.", f".{ours}.")
        for theirs, ours in {"conv1": "enter", "conv2": "bypass", "conv3": "join", "m": "blocks"}.items()
    ),
    *((rf"\.{theirs}\.", f".{ours}.") for theirs, ours in {"dconv": "0", "pconv": "1", "bn": "norm"}.items()),
]


def renamed(state: Mapping[str, Tensor], renames: Sequence[tuple[str, str]]) -> dict[str, Tensor]:
    tensors = {}
    for key, tensor in state.items():
        key = key.removeprefix("module.")
        for pattern, replacement in renames:
            key = re.sub(pattern, replacement, key)
        tensors[key] = tensor
    return tensors


def convert(state: Mapping[str, Tensor]) -> tuple[str, int, dict[str, Tensor]]:
    """Give the model's name, its number of classes, and the tensors under their new names."""
    tensors = renamed(state, _RENAMES)
    stem, classes = tensors.get(f"{_STEM}conv.weight"), tensors.get("head.levels.0.cls.bias")
    if stem is None or classes is None:
        raise ValueError("its tensors are not those of Megvii's YOLOX")
    name = "yolox-darknet53" if stem.shape[1:2] == (3,) else _BY_STEM_WIDTH.get(len(stem))
    if name is None:
        raise ValueError(f"it is a YOLOX of width {len(stem) / 64}, which is none of the published variants")
    return name, len(classes), tensors
