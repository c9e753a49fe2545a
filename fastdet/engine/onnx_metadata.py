"""What an ONNX export says of itself, held against the shapes of its graph."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import torch

from fastdet.contract.postprocess import Detections
from fastdet.models import Description, Detector
from fastdet.models.catalogue import entry_of

BUILT_IN_KEY = "fastdet.postprocess"

_Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]


class _BuiltIn(msgspec.Struct):
    score_threshold: _Fraction
    iou_threshold: _Fraction
    class_agnostic: bool
    max_detections: Annotated[int, msgspec.Meta(ge=1)]


def built_in_options(metadata: Mapping[str, str]) -> dict[str, Any]:
    """Give the postprocess options that the export has fixed; a raw one has none."""
    try:
        fields = msgspec.json.decode(metadata.get(BUILT_IN_KEY, "{}"), type=dict[str, Any])
        return msgspec.structs.asdict(msgspec.convert(fields, _BuiltIn)) if fields else {}
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"its {BUILT_IN_KEY} entry is damaged: {error}") from error


def check_graph(session: Any, description: Description, built_in: Mapping[str, Any], decoder: Detector) -> None:
    inputs, outputs = (
        {end.name: end.shape[1:] for end in ends} for ends in (session.get_inputs(), session.get_outputs())
    )
    size = description.preprocessing.size
    if entry_of(description.model).is_two_stage:
        raise ValueError(f"its description is damaged: {description.model} has no export")
    _check_agree("inputs", inputs, {"images": [3, *size]})
    _check_agree("outputs", tuple(outputs), Detections._fields if built_in else decoder.output_names)
    if not all(isinstance(side, int) for shape in outputs.values() for side in shape):
        return  # another exporter's version, or an optimiser, may leave them open
    if built_in:
        _check_agree("number of detections", outputs["scores"], [built_in["max_detections"]])
        return
    _check_agree("number of classes", outputs["class_logits"][-1], len(description.class_names))
    try:  # a batch of no images shows whether the model has as many anchors
        decoder.detect(tuple(torch.empty(0, *shape) for shape in outputs.values()), size)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"its description is damaged: its outputs are not those of {description.model}") from error


def _check_agree(what: str, in_graph: object, stated: object) -> None:
    if in_graph != stated:
        raise ValueError(f"its description is damaged: it gives the {what} as {stated}, but its graph has {in_graph}")
