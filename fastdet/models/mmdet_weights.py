"""An MMDetection checkpoint in this package's terms. Its tensors tell the model, and its config only the rest."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.contract.common import check_fraction
from fastdet.models import mmdet_history, mmdet_one_stage, mmdet_two_stage, mmdet_yolox
from fastdet.models.catalogue import entry_of
from fastdet.models.detector import Preprocessing
from fastdet.models.mmdet_config import Config, numbers, read_config, section
from fastdet.models.mmdet_pipeline import input_size, pipeline_of, pixels_of

# Each has `recognise`, `options_of` and `converted`.
_FAMILIES = mmdet_two_stage, mmdet_yolox, mmdet_one_stage
# MMDetection cuts these models' class scores, and fastdet their products with the centre-ness, which is seldom less.
LOW_CENTERNESS = 0.2


class Converted(NamedTuple):
    model: str
    options: dict[str, Any]
    classes: int
    class_names: list[str] | None
    tensors: dict[str, Tensor]
    settings: dict[str, Any]  # the fields of its `Description` that the config gives
    notes: list[str]  # what was guessed, or will be done otherwise than in MMDetection


def convert(state: Mapping[str, Tensor], meta: Any) -> Converted:
    state = {key.removeprefix("module."): tensor for key, tensor in state.items()}
    # MMDetection 2 swaps the moving averages into the weights' places to save them, so these are the raw weights.
    state = {key: tensor for key, tensor in state.items() if not key.startswith("ema_")}
    try:
        return _convert(state, section(meta))
    except RecursionError as error:
        raise ValueError("its config cannot be read: it is nested too deep") from error
    except (LookupError, RuntimeError, TypeError) as error:
        raise ValueError(f"its tensors are not as MMDetection writes them: {error!r:.200}") from error


def _convert(state: Mapping[str, Tensor], meta: Config) -> Converted:
    source, notes = meta.get("cfg") or meta.get("config"), list[str]()
    config = read_config(source) if isinstance(source, str) else {}
    model, steps = mmdet_history.in_todays_spelling(config), pipeline_of(config)
    family, name, classes = _recognise(state, model)
    _check_version(state, meta, model, classes, notes)
    if "type" not in section(model, "backbone"):
        raise ValueError(
            f"it is a {name}, but lacks MMDetection's config of its model, which alone tells its strides and "
            "activations; give the checkpoint as the trainer wrote it, or put the whole config's text in meta['cfg']"
        )
    options, pixels = family.options_of(name, state, model), pixels_of(config, model, steps)
    if pixels is None:
        raise ValueError("its config does not say how images are normalised; put all of its text in meta['cfg']")
    tensors = family.converted(name, state, pixels)
    if family is mmdet_yolox and "backbone.mean" in tensors:
        options["normalised"] = True
    for key in [key for key in tensors if key.endswith(".running_mean")]:  # Caffe's batch norms do not count
        tensors.setdefault(key.replace("running_mean", "num_batches_tracked"), torch.tensor(0))

    size, turns = input_size(steps, "data" not in config, notes) or ((entry_of(name).size,) * 2, False)
    settings = {"preprocessing": Preprocessing(size, pixels.fill, turns=turns), **_thresholds(name, model, notes)}
    if family is mmdet_two_stage:
        notes += mmdet_two_stage.notes_on(model)
    names = section(meta, "dataset_meta").get("classes") or meta.get("CLASSES")
    names = list(map(str, names)) if isinstance(names, list | tuple) and len(names) == classes else None
    return Converted(name, options, classes, names, tensors, settings, notes)


def _recognise(state: Mapping[str, Tensor], model: Config) -> tuple[Any, str, int]:
    for family in _FAMILIES:
        if found := family.recognise(state, model):
            name, classes = found
            return family, name, classes
    kinds = model.get("type"), section(model, "roi_head").get("type"), section(model, "bbox_head").get("type")
    kind = " with ".join(f"{kind!s:.50}" for kind in kinds if kind)
    raise ValueError(f"it is MMDetection's {kind or 'checkpoint'}, but its tensors are of no model that fastdet has")


def _check_version(state: Mapping[str, Tensor], meta: Config, model: Config, classes: int, notes: list[str]) -> None:
    head = next(iter(mmdet_two_stage.stages_of(model, "bbox_head")), model.get("bbox_head"))
    if not mmdet_history.is_version_1(meta, section(head).get("num_classes"), classes):
        return
    has_roi_head = any(key.startswith("roi_head.") for key in state)  # which 1.x never had
    if not (has_roi_head and mmdet_history.may_be_of_the_2_0_zoo(meta, classes)):
        raise ValueError(mmdet_history.VERSION_1_REFUSAL)
    notes.append(
        "its config is of MMDetection 1.x and its tensors of 2.0, so it is taken for a model of 2.0; "
        "if upgrade_model_version.py made it, its boxes will be slightly off"
    )


def _thresholds(name: str, model: Config, notes: list[str]) -> dict[str, float]:
    test = section(model, "test_cfg", "rcnn") or section(model, "test_cfg")
    nms, thresholds = section(test, "nms"), {}
    if nms.get("type", "nms") != "nms" or nms.get("class_agnostic"):
        notes.append(f"its config asks for the NMS {nms!r:.100}, but fastdet runs plain NMS for each class")
    for field, stated in ("score_threshold", test.get("score_thr")), ("iou_threshold", nms.get("iou_threshold")):
        if stated is None:
            notes.append(f"its config gives no {field}, so {getattr(entry_of(name), field)} is taken")
            continue
        (thresholds[field],) = numbers(field, stated, 1)
        check_fraction(f"its config's {field}", thresholds[field])
    if name in ("fcos", "atss") and "score_threshold" in thresholds:
        thresholds["score_threshold"] = round(thresholds["score_threshold"] * LOW_CENTERNESS, 9)
    return thresholds
