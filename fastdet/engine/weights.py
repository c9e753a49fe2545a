"""Weights files: this package's safetensors, and the checkpoints of Megvii's YOLOX and of MMDetection."""

import dataclasses
import http.client
import json
import logging
import os
import pickle
import re
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fastdet.engine.files import replacing
from fastdet.engine.progress import tracked
from fastdet.models import Description, Detector, Preprocessing, build, mmdet_weights, official

FORMAT_VERSION = 1
METADATA_KEY = "fastdet"

Weights = str | Path | Detector


def load(weights: str | Path, *, model: str | None = None, names: Sequence[str] | None = None) -> Detector:
    """Read a detector, in eval mode. No code in the file is run.

    `weights` is a .safetensors file of this package's, a .pth of YOLOX or MMDetection, or "coco" for the
    official release of `model`, by default yolox-s. `names` replace those of its classes.
    """
    path = _official_release(model or "yolox-s") if weights == "coco" else Path(weights).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no weights file {path}; give a .safetensors or .pth file, or coco")
    if path.suffix.lower() == ".onnx":
        raise ValueError(
            f"{path} is an export, which only predict and eval take; give the weights that it was made from"
        )
    try:
        detector = _read_own(path) if path.suffix.lower() == ".safetensors" else _read_pickled(path)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    detector.description = adjusted(detector.description, model, names)
    return detector.eval()


def save(detector: Detector, path: str | Path) -> None:
    """Write all that `load` needs, as safetensors. A failure leaves any earlier file whole."""
    if Path(path).suffix.lower() != ".safetensors":
        raise ValueError(f"{path} must end in .safetensors")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in detector.state_dict().items()}
    description = detector.description
    with torch.device("meta"):  # only the shapes matter
        _check_fit(build(description.model, len(description.class_names), **description.options), tensors)
    with replacing(Path(path).expanduser()) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, {METADATA_KEY: description_json(description)}))


def detector_of(weights: Weights, model: str | None, names: Sequence[str] | None) -> tuple[Detector, Description]:
    """A caller's own detector is left as it is."""
    detector = weights if isinstance(weights, Detector) else load(weights, model=model)
    return detector, adjusted(detector.description, model, names)


def adjusted(description: Description, model: str | None, names: Sequence[str] | None) -> Description:
    if model not in (None, description.model):
        raise ValueError(f"the weights are those of {description.model}, not {model}")
    if names is None:
        return description
    if isinstance(names, str) or len(names) != len(description.class_names):
        raise ValueError(f"the weights have {len(description.class_names)} classes, but names is {names!r:.200}")
    return dataclasses.replace(description, class_names=tuple(map(str, names)))


def description_json(description: Description) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(description)})


def parse_description(metadata: Mapping[str, str] | None) -> Description:
    if not metadata or METADATA_KEY not in metadata:
        raise ValueError("it was not written by fastdet, so it does not say which model it holds")
    try:
        fields = json.loads(metadata[METADATA_KEY])
        if (version := fields["format_version"]) != FORMAT_VERSION:
            raise ValueError(
                f"its format version is {version}, and this fastdet reads {FORMAT_VERSION}; upgrade fastdet"
            )
        (height, width), fill = map(int, fields["preprocessing"]["size"]), int(fields["preprocessing"]["fill"])
        names, thresholds = (
            tuple(map(str, fields["class_names"])),
            (float(fields["score_threshold"]), float(fields["iou_threshold"])),
        )
        options = {name: value for name, value in fields["options"].items() if name != "pretrained"}
        return Description(str(fields["model"]), options, names, Preprocessing((height, width), fill), *thresholds)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"its description is damaged: {error!r}") from error


def read_safetensors(path: Path) -> tuple[dict[str, Tensor], Description, dict[str, str]]:
    """Give the tensors, the description and all the metadata."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata()
        description = parse_description(metadata)
        return safetensors.torch.load_file(path), description, metadata
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is truncated, or not safetensors: {error}") from error


def _read_own(path: Path) -> Detector:
    tensors, description, _ = read_safetensors(path)
    detector = build(description.model, class_names=description.class_names, **description.options)
    detector.description = description
    return _filled(detector, tensors)


class _Unused:
    """Stands in for what trainers keep beside the weights: YOLOX's best AP, and MMEngine's logs."""

    def __init__(self, *arguments: object) -> None:
        del arguments

    def __setstate__(self, state: object) -> None:
        del state


_UNUSED = [
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *("numpy.dtype", "numpy.ndarray", "builtins.getattr", "mmengine.logging.history_buffer.HistoryBuffer"),
]


def _read_pickled(path: Path) -> Detector:
    try:
        with torch.serialization.safe_globals([(_Unused, name) for name in _UNUSED]):
            content: Any = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        refused = re.search(r"GLOBAL ([\w.]+)", str(error))
        problem = f"it holds {refused[1]}" if refused else "it is no checkpoint, or holds more than tensors"
        raise ValueError(f"{problem}; fastdet never runs pickled code") from error
    except (RuntimeError, EOFError, OSError, LookupError) as error:
        raise ValueError("it is truncated, or not a PyTorch checkpoint") from error
    state = content.get("model", content.get("state_dict", content)) if isinstance(content, dict) else None
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise ValueError("it is not a checkpoint of Megvii's YOLOX or of MMDetection")
    if any(key.removeprefix("module.").startswith(("bbox_head.", "roi_head.")) for key in state):
        return _from_mmdetection(state, content.get("meta"))
    name, classes, tensors = official.convert(state)
    detector = _filled(build(name, classes, class_names=_usual_names(classes)), tensors)
    if official.looks_normalised(tensors):
        logging.getLogger("fastdet").warning(
            "%s looks trained on normalised RGB, as before YOLOX 0.1.1, but fastdet gives it BGR from 0 to 255", path
        )
    return detector


def _from_mmdetection(state: Mapping[str, Tensor], meta: Any) -> Detector:
    model, options, classes, names, tensors, iou_threshold = mmdet_weights.convert(state, meta)
    detector = _filled(build(model, classes, class_names=names or _usual_names(classes), **options), tensors)
    if iou_threshold:
        detector.description = dataclasses.replace(detector.description, iou_threshold=iou_threshold)
    return detector


def _usual_names(classes: int) -> Sequence[str] | None:
    return official.COCO_CLASSES if classes == len(official.COCO_CLASSES) else None


def _filled(detector: Detector, tensors: Mapping[str, Tensor]) -> Detector:
    _check_fit(detector, tensors)
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise ValueError(f"{broken[0]} is not finite; the training that made it diverged")
    detector.load_state_dict(tensors)
    return detector


def _check_fit(detector: Detector, tensors: Mapping[str, Tensor]) -> None:
    expected, found = ({name: tensor.shape for name, tensor in own.items()} for own in (detector.state_dict(), tensors))
    if wrong := sorted({name for name, _ in expected.items() ^ found.items()}):
        raise ValueError(f"{len(wrong)} of its tensors do not fit {detector.description.model}, such as {wrong[0]}")


def _official_release(model: str) -> Path:
    if model not in official.FILES:
        raise ValueError(f"{model} has no official COCO weights; {', '.join(official.FILES)} do")
    path = Path(torch.hub.get_dir(), "checkpoints", official.FILES[model])
    if path.exists():
        return path
    url = f"{os.environ.get('FASTDET_WEIGHTS_URL', official.RELEASE)}/{path.name}"
    with replacing(path) as draft:
        try:
            with urllib.request.urlopen(url, timeout=30) as response, draft.open("wb") as file:
                mebibytes = -(-int(response.headers.get("Content-Length", 0)) // 2**20) or None
                file.writelines(tracked(iter(lambda: response.read(2**20), b""), mebibytes, f"Fetching {path.name}"))
            _read_pickled(draft)  # so that a broken download is never cached
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise OSError(
                f"cannot fetch {url}: {error}. If you are offline, get it elsewhere and put it at {path}"
            ) from error
    return path
