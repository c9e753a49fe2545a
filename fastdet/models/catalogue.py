"""Every model by name."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fastdet.contract.common import check_choice
from fastdet.models.detector import Description, Detector, Preprocessing, class_key
from fastdet.models.yolov1 import YoloV1
from fastdet.models.yolox import csp_yolox, darknet_yolox


class Entry(NamedTuple):
    make: Callable[..., Detector]
    size: int
    iou_threshold: float
    options: tuple[str, ...] = ()
    recipe: Mapping[str, Any] = {}  # where its training differs from YOLOX-s's


_TINY = {"scale": (0.5, 1.5), "mixup": 0.0, "multi_scale": (0.77, 1.54)}  # 320 to 640 pixels
_YOLOV1 = {
    "ssd": True,
    "mosaic": 0.0,
    "mixup": 0.0,
    "multi_scale": (0.5, 1.5),
    "epochs": 150,
    "freeze": 2,
    "scale": (0.25, 3.3),
}

CATALOGUE = {
    "yolox-nano": Entry(
        partial(csp_yolox, width=16, depth=1, depthwise=True), 416, 0.65, recipe=_TINY | {"mosaic": 0.5}
    ),
    "yolox-tiny": Entry(partial(csp_yolox, width=24, depth=1), 416, 0.65, recipe=_TINY),
    "yolox-s": Entry(partial(csp_yolox, width=32, depth=1), 640, 0.65),
    "yolox-m": Entry(partial(csp_yolox, width=48, depth=2), 640, 0.65),
    "yolox-l": Entry(partial(csp_yolox, width=64, depth=3), 640, 0.65),
    "yolox-x": Entry(partial(csp_yolox, width=80, depth=4), 640, 0.65),
    "yolox-darknet53": Entry(darknet_yolox, 640, 0.65),
    **{
        f"yolov1-r{depth}": Entry(partial(YoloV1, depth=depth), 416, 0.5, ("depthwise", "pretrained"), _YOLOV1)
        for depth in (18, 34, 50, 101)
    },
}
NAMES = tuple(CATALOGUE)
MOST_CLASSES = 100_000


def entry_of(name: str) -> Entry:
    check_choice("model", name, CATALOGUE)
    return CATALOGUE[name]


def build(
    name: str, num_classes: int | None = None, *, class_names: Sequence[str] | None = None, **options: Any
) -> Detector:
    """Make an untrained detector, by default with 80 classes. Unnamed classes are called "0", "1" and so on.

    The YOLOv1 models take `depthwise=True` for a lighter head, and `pretrained=True` to fetch their ResNet's
    ImageNet weights.
    """
    entry = entry_of(name)
    if unknown := options.keys() - entry.options:
        raise ValueError(
            f"{name} has no option {', '.join(sorted(unknown))}; it takes {', '.join(entry.options) or 'none'}"
        )
    if num_classes is None:
        num_classes = 80 if class_names is None else len(class_names)
    if not 1 <= num_classes <= MOST_CLASSES:
        raise ValueError(f"num_classes is {num_classes} but must be from 1 to {MOST_CLASSES}")
    names = tuple(map(str, range(num_classes) if class_names is None else class_names))
    if len(names) != num_classes:
        raise ValueError(f"there are {len(names)} class names for {num_classes} classes")
    detector = entry.make(num_classes, **options)
    options.pop("pretrained", None)  # a file brings its own weights
    detector.description = Description(
        name, options, names, Preprocessing((entry.size,) * 2), 0.01, entry.iou_threshold
    )
    return detector


@torch.no_grad()
def adapt(source: Detector, target: Detector) -> None:
    """Copy the weights to the same model with other classes. A class of the same name keeps what it has learned."""
    old, new = source.description, target.description
    known = {class_key(name): label for label, name in enumerate(old.class_names)}
    labels = [known.get(class_key(name)) for name in new.class_names]
    if old.is_unnamed and len(old.class_names) == len(labels) and None in labels:
        labels = list(range(len(labels)))
    with torch.device("meta"):  # which tensors have a row for each class?
        other = build(old.model, len(old.class_names) + 1, **old.options).state_dict()
    for (name, tensor), own in zip(source.state_dict().items(), target.state_dict().values(), strict=True):
        if other[name].shape == tensor.shape:
            own.copy_(tensor)
            continue
        for row, label in enumerate(labels):
            if label is not None:
                own[row] = tensor[label]
