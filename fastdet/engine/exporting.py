"""The `export` command."""

import copy
import dataclasses
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastdet.contract.postprocess import Detections, ImageDetections
from fastdet.engine.claims import claimed_file
from fastdet.engine.files import check_inputs_safe, check_replaceable, replacing
from fastdet.engine.limits import input_size, postprocess_options
from fastdet.engine.onnx_metadata import BUILT_IN_KEY
from fastdet.engine.runners import open_onnx
from fastdet.engine.weights import METADATA_KEY, Weights, description_json, detector_of, save
from fastdet.models import Detector, for_inference
from fastdet.models.catalogue import entry_of


def export(
    weights: Weights,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    raw: bool = False,
    model: str | None = None,
    names: Sequence[str] | None = None,
    activation: str | None = None,
    normalised: bool | None = None,
    size: int | tuple[int, int] | None = None,
    score: float | None = None,
    nms: float | None = None,
    agnostic: bool = False,
    max_detections: int = 300,
) -> Path:
    """Write ONNX with a dynamic batch, checked against PyTorch on ONNX Runtime.

    Args:
        weights: A .safetensors or .pth file, or coco for the official release.
        out: The file to write; by default MODEL.onnx. One that ends in .safetensors gets fastdet's own format.
        overwrite: Replace that file.
        raw: Give the head's outputs, without decoding and NMS.
        max_detections: The number of rows for each image.
        score: The lowest score to keep; by default the weights' own.
    """
    source, description = detector_of(weights, model, names, activation=activation, normalised=normalised)
    path = Path(out or f"{description.model}.onnx").expanduser()
    if path.suffix.lower() not in (".onnx", ".safetensors"):
        raise ValueError(f"out is {path} but must end in .onnx or .safetensors")
    if path.suffix.lower() == ".onnx" and entry_of(description.model).is_two_stage:
        raise ValueError(
            f"{description.model} has two stages, and only those with one export to ONNX; --out FILE.safetensors works"
        )
    score, nms = (
        description.score_threshold if score is None else score,
        description.iou_threshold if nms is None else nms,
    )
    options = postprocess_options(score, nms, agnostic, max_detections)
    if (raw or path.suffix.lower() != ".onnx") and (agnostic or max_detections != 300):
        raise ValueError("agnostic and max_detections need ONNX with NMS; otherwise give them to predict")

    turns = description.preprocessing.turns and size is None and path.suffix.lower() != ".onnx"  # which has one size
    preprocessing = dataclasses.replace(
        description.preprocessing, size=input_size(size, description.preprocessing.size), turns=turns
    )
    detector = copy.copy(source)
    detector.description = dataclasses.replace(
        description, preprocessing=preprocessing, score_threshold=score, iou_threshold=nms
    )
    with claimed_file(path):
        if path.is_dir():
            raise FileExistsError(f"{path} is a folder, not a file; choose another --out")
        check_inputs_safe([path], [] if isinstance(weights, Detector) else [Path(weights).expanduser()])
        check_replaceable([path], overwrite=overwrite)
        if path.suffix.lower() == ".safetensors":
            save(detector, path)
            return path
        folded = for_inference(detector, portable=True)
        with replacing(path) as draft:
            _write_onnx(folded, draft, {} if raw else options)
            _check(folded, draft, options)
    return path


class _WithPostprocess(nn.Module):
    def __init__(self, detector: Detector, options: dict[str, Any]) -> None:
        super().__init__()
        self.detector, self.options = detector, options

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.detector.predict(images, **self.options))


def _write_onnx(detector: Detector, path: Path, built_in: dict[str, Any]) -> None:
    from fastdet.engine.onnx_postprocess import OPSET, translate_postprocess

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own internals
        program = torch.onnx.export(
            _WithPostprocess(detector, built_in).eval() if built_in else detector,
            (torch.zeros(2, 3, *detector.description.preprocessing.size),),
            input_names=["images"],
            output_names=Detections._fields if built_in else detector.output_names,
            dynamic_shapes=({0: "batch"},),
            opset_version=OPSET,
            custom_translation_table={torch.ops.fastdet.postprocess.default: translate_postprocess},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update(
        {METADATA_KEY: description_json(detector.description), BUILT_IN_KEY: json.dumps(built_in)}
    )
    program.save(path, external_data=False)


def _check(detector: Detector, path: Path, options: dict[str, Any]) -> None:
    """On a blank image and two of coloured blocks, another batch size than that of the export."""
    size = detector.description.preprocessing.size
    blocks = torch.randint(256, (3, 3, 7, 7), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    blocks[0] = detector.description.preprocessing.grey
    images, runner = nn.functional.interpolate(blocks, size), open_onnx(path, torch.device("cpu"))
    options = options if runner.built_in else options | {"score_threshold": 0.0}
    found, outputs = runner.detect(images, **{"classes": None} | options), detector(images)
    expected = detector.detect(outputs, size, **options)
    for image, (own, best) in enumerate(zip(found.unpadded(), expected.scores[:, 0], strict=True)):
        agrees = abs(max([options["score_threshold"], *own.scores[:1]]) - max(options["score_threshold"], best)) <= 1e-3
        if not (agrees and _are_among(own, detector, tuple(output[image : image + 1] for output in outputs))):
            raise RuntimeError("ONNX Runtime's detections differ from PyTorch's, so nothing was written")


def _are_among(own: ImageDetections, detector: Detector, outputs: tuple[Tensor, ...]) -> bool:
    """Rounding may reorder equal scores, so each row is compared with what PyTorch gives for its anchor."""
    if not len(own.scores):
        return True
    options = {
        "score_threshold": max(0.99 * float(own.scores[-1]) - 1e-6, 0),
        "iou_threshold": 1.0,
        "max_detections": None,
    }
    (every,) = detector.detect(outputs, detector.description.preprocessing.size, **options).unpadded()
    if not len(every.scores):
        return False
    classes = len(detector.description.class_names)
    own_keys, keys = (rows.anchor_index * classes + rows.labels * detector.multi_label for rows in (own, every))
    keys, order = keys.sort()
    rows = order[torch.searchsorted(keys, own_keys).clamp(max=len(keys) - 1)]
    return torch.allclose(own.boxes, every.boxes[rows], rtol=1e-3, atol=0.1) and torch.allclose(
        own.scores, every.scores[rows], atol=1e-3
    )
