"""Every model by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from fastdet.contract.common import check_choice
from fastdet.models.atss import Atss
from fastdet.models.detector import Description, Detector, Preprocessing, class_key
from fastdet.models.fcos import Fcos
from fastdet.models.foveabox import FoveaBox
from fastdet.models.fsaf import FreeFsaf, Fsaf
from fastdet.models.ghm import Ghm
from fastdet.models.grid_rcnn import GridRcnn
from fastdet.models.htc import HybridTaskCascade
from fastdet.models.ota import Ota
from fastdet.models.rcnn import CASCADE, Design, Rcnn
from fastdet.models.retinanet import RetinaNet
from fastdet.models.vfnet import VarifocalNet
from fastdet.models.yolov1 import YoloV1
from fastdet.models.yolox import csp_yolox, darknet_yolox


class Entry(NamedTuple):
    make: Callable[..., Detector]
    size: int
    iou_threshold: float
    options: tuple[str, ...] = ()
    recipe: Mapping[str, Any] = {}  # where its training differs from YOLOX-s's
    score_threshold: float = 0.01
    extends: tuple[str, ...] = ()  # the models whose weights it can start from
    is_two_stage: bool = False
    has_masks: bool = False


_TINY = {"scale": (0.5, 1.5), "mixup": 0.0, "multi_scale": (0.77, 1.54)}  # 320 to 640 pixels
_YOLOV1 = {"ssd": True, "mosaic": 0.0, "mixup": 0.0, "scale": (0.25, 3.3), "multi_scale": (0.5, 1.5)}
_YOLOV1 |= {"epochs": 150, "freeze": 2}
# The "1x" schedule that all these papers use.
_PYRAMID = {
    **{"epochs": 12, "batch": 16, "schedule": "step", "final_lr": 0.01, "ema": 0.0, "freeze": 2, "clip": 35.0},
    **{"mosaic": 0.0, "mixup": 0.0, "hsv": 0.0, "multi_scale": (1.0, 1.0)},
    **{"sgd_lr_per_image": 0.01 / 16, "sgd_decay": 1e-4, "adamw_lr": 2e-4, "part": 4},
}


def _on_a_pyramid(make: Callable[..., Detector], iou: float, score: float, *options: str, **recipe: Any) -> Entry:
    return Entry(make, 1024, iou, ("backbone", "caffe", "pretrained", *options), _PYRAMID | recipe, score)


def _two_stage(make: Callable[..., Detector], iou: float, score: float, *options: str, **recipe: Any) -> Entry:
    entry = _on_a_pyramid(make, iou, score, *options, sgd_lr_per_image=0.02 / 16, part=2, **recipe)
    return entry._replace(is_two_stage=True)


def _rcnn(design: Design, *extends: str) -> Entry:
    return _two_stage(partial(Rcnn, design=design), 0.5, 0.05)._replace(has_masks=design.masks, extends=extends)


_CASCADE = Design(CASCADE, boxes="shared", classic=True)
_YOLOXES = {
    "yolox-nano": Entry(
        partial(csp_yolox, width=16, depth=1, depthwise=True), 416, 0.65, recipe=_TINY | {"mosaic": 0.5}
    ),
    "yolox-tiny": Entry(partial(csp_yolox, width=24, depth=1), 416, 0.65, recipe=_TINY),
    "yolox-s": Entry(partial(csp_yolox, width=32, depth=1), 640, 0.65),
    "yolox-m": Entry(partial(csp_yolox, width=48, depth=2), 640, 0.65),
    "yolox-l": Entry(partial(csp_yolox, width=64, depth=3), 640, 0.65),
    "yolox-x": Entry(partial(csp_yolox, width=80, depth=4), 640, 0.65),
    "yolox-darknet53": Entry(darknet_yolox, 640, 0.65),
}
_YOLOXES = {name: entry._replace(options=("activation", "normalised")) for name, entry in _YOLOXES.items()}
CATALOGUE = {
    **_YOLOXES,
    **{
        f"{name}-e2e": entry._replace(make=partial(entry.make, end_to_end=True), iou_threshold=1.0, extends=(name,))
        for name, entry in _YOLOXES.items()
    },
    **{
        f"yolov1-r{depth}": Entry(partial(YoloV1, depth=depth), 416, 0.5, ("depthwise", "pretrained"), _YOLOV1)
        for depth in (18, 34, 50, 101)
    },
    "retinanet": _on_a_pyramid(RetinaNet, 0.5, 0.05),
    "ghm": _on_a_pyramid(Ghm, 0.5, 0.05)._replace(extends=("retinanet",)),
    "fsaf": _on_a_pyramid(Fsaf, 0.5, 0.05, clip=10.0)._replace(extends=("fsaf-free",)),
    "fsaf-free": _on_a_pyramid(FreeFsaf, 0.5, 0.05, clip=10.0),
    "foveabox": _on_a_pyramid(FoveaBox, 0.5, 0.05),
    "vfnet": _on_a_pyramid(VarifocalNet, 0.6, 0.05),
    # The papers' 0.05 is on the class score alone, and these multiply it by another.
    "fcos": _on_a_pyramid(Fcos, 0.6, 0.01, "improved"),
    "atss": _on_a_pyramid(Atss, 0.6, 0.01),
    "ota": _on_a_pyramid(Ota, 0.6, 0.01),
    "faster-rcnn": _rcnn(Design()),
    "mask-rcnn": _rcnn(Design(masks=True, low_quality=True), "faster-rcnn"),
    "cascade-rcnn": _rcnn(_CASCADE),
    "cascade-mask-rcnn": _rcnn(_CASCADE._replace(masks=True), "cascade-rcnn"),
    "grid-rcnn": _two_stage(GridRcnn, 0.3, 0.03, epochs=25),
    "htc": _two_stage(HybridTaskCascade, 0.5, 0.001, "semantic")._replace(
        has_masks=True, extends=("cascade-rcnn", "cascade-mask-rcnn")
    ),
}
NAMES = tuple(CATALOGUE)
MOST_CLASSES = 100_000


def entry_of(name: str) -> Entry:
    check_choice("model", name, CATALOGUE)
    return CATALOGUE[name]


def option_of(description: Description, name: str) -> Any:
    """Give the value that the model was built with, which is not stored if it was left to its default."""
    entry = entry_of(description.model)
    if name not in entry.options:
        raise ValueError(f"{description.model} has no option {name}; leave it out")
    return description.options.get(name, inspect.signature(entry.make).parameters[name].default)


def is_on_a_pyramid(name: str) -> bool:
    return "backbone" in entry_of(name).options


def build(
    name: str, num_classes: int | None = None, *, class_names: Sequence[str] | None = None, **options: Any
) -> Detector:
    """Make an untrained detector, by default with 80 classes. Unnamed classes are called "0", "1" and so on.

    docs/models.md lists the options of each. With a ResNet, `pretrained=True` fetches its ImageNet weights.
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
    options = ({"backbone": "resnet50"} if is_on_a_pyramid(name) else {}) | options
    detector = entry.make(num_classes, **options)
    options.pop("pretrained", None)  # a file brings its own weights
    detector.description = Description(
        name, options, names, Preprocessing((entry.size,) * 2), entry.score_threshold, entry.iou_threshold
    )
    return detector


@torch.no_grad()
def adapt(source: Detector, target: Detector) -> list[bool]:
    """Copy the weights to the same model, or one that extends it. Tell which classes keep their predictors, by name."""
    old, new = source.description, target.description
    known = {class_key(name): label for label, name in enumerate(old.class_names)}
    labels = [known.get(class_key(name)) for name in new.class_names]
    if old.is_unnamed and len(old.class_names) == len(labels) and None in labels:
        labels = list(range(len(labels)))
    with torch.device("meta"):  # which tensors have a row for each class?
        other = build(old.model, len(old.class_names) + 1, **old.options).state_dict()
    targets = target.state_dict()
    for name, tensor in source.state_dict().items():
        if name not in targets:  # HTC's semantic predictor, for another kind of map
            continue
        if other[name].shape == tensor.shape:
            targets[name].copy_(tensor)
            continue
        # Each anchor, or each side of a box, has its own rows. After them may come the background's.
        sets = len(other[name]) - len(tensor)
        theirs, own = (
            rows[: sets * count].unflatten(0, (sets, -1))
            for rows, count in ((tensor, len(old.class_names)), (targets[name], len(labels)))
        )
        targets[name][sets * len(labels) :] = tensor[sets * len(old.class_names) :]
        for row, label in enumerate(labels):
            if label is not None:
                own[:, row] = theirs[:, label]
    return [label is not None for label in labels]
