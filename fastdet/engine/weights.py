"""Loading any weights, and this package's own format."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
from torch import Tensor

from fastdet.contract.common import check_fraction
from fastdet.engine.files import replacing
from fastdet.engine.foreign import official_release, read_pickled
from fastdet.engine.versions import stamped, upgraded
from fastdet.models import Description, Detector, Preprocessing
from fastdet.models.blocks import check_activations
from fastdet.models.catalogue import option_of
from fastdet.models.detector import check_fit
from fastdet.models.restoring import restored, skeleton

METADATA_KEY = "fastdet"

Weights = str | Path | Detector


def load(
    weights: str | Path,
    *,
    model: str | None = None,
    names: Sequence[str] | None = None,
    activation: str | None = None,
    normalised: bool | None = None,
) -> Detector:
    """Read a detector, in eval mode. No code in the file is run.

    `weights` is a .safetensors file of this package's, a .pth of YOLOX or MMDetection, or "coco" for the
    official release of `model`, by default yolox-s. `names` replace those of its classes. `activation` (silu,
    relu or lrelu) and `normalised` (RGB, as ByteTrack's) say how a YOLOX was trained, which its .pth does not.
    """
    stated = {"activation": activation, "normalised": normalised}
    path = official_release(model or "yolox-s") if weights == "coco" else Path(weights).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no weights file {path}; give a .safetensors or .pth file, or coco")
    if path.suffix.lower() == ".onnx":
        raise ValueError(
            f"{path} is an export, which only predict and eval take; give the weights that it was made from"
        )
    try:
        detector = _read_own(path) if path.suffix.lower() == ".safetensors" else read_pickled(path, stated)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    detector.description = adjusted(detector.description, model, names, **stated)
    return detector.eval()


def save(detector: Detector, path: str | Path) -> None:
    """Write all that `load` needs, as safetensors. A failure leaves any earlier file whole."""
    if Path(path).suffix.lower() != ".safetensors":
        raise ValueError(f"{path} must end in .safetensors")
    tensors = {name: tensor.cpu().contiguous() for name, tensor in detector.state_dict().items()}
    description = detector.description
    check_fit(described := skeleton_of(description), tensors)
    check_activations(described, detector)
    with replacing(Path(path).expanduser()) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, {METADATA_KEY: description_json(description)}))


def detector_of(
    weights: Weights, model: str | None, names: Sequence[str] | None, **stated: Any
) -> tuple[Detector, Description]:
    """A caller's own detector is left as it is."""
    detector = weights if isinstance(weights, Detector) else load(weights, model=model, **stated)
    return detector, adjusted(detector.description, model, names, **stated)


def adjusted(description: Description, model: str | None, names: Sequence[str] | None, **stated: Any) -> Description:
    if model not in (None, description.model):
        raise ValueError(f"the weights are those of {description.model}, not {model}")
    for option, value in stated.items():
        if value is not None and value != (own := option_of(description, option)):
            raise ValueError(f"{option} is {value}, but the weights say {own}; leave it out")
    if names is None:
        return description
    if isinstance(names, str) or len(names) != len(description.class_names):
        raise ValueError(f"the weights have {len(description.class_names)} classes, but names is {names!r:.200}")
    return dataclasses.replace(description, class_names=tuple(map(str, names)))


def skeleton_of(description: Description) -> Detector:
    return skeleton(description.model, len(description.class_names), description.options)


def description_json(description: Description) -> str:
    return json.dumps(stamped(dataclasses.asdict(description)))


def parse_description(metadata: Mapping[str, str] | None) -> Description:
    if not metadata or METADATA_KEY not in metadata:
        raise ValueError("it was not written by fastdet, so it does not say which model it holds")
    try:
        fields = upgraded("description", json.loads(metadata[METADATA_KEY]))
        description = msgspec.convert(fields, Description, strict=False)
        # A default is for new models. In place of a stored value, it would change the predictions.
        if missing := {field.name for field in dataclasses.fields(Preprocessing)} - fields["preprocessing"].keys():
            raise KeyError(min(missing))
    except KeyError as error:
        raise ValueError(f"its description is damaged: it lacks {error}") from error
    except (TypeError, AttributeError, RecursionError, json.JSONDecodeError, msgspec.ValidationError) as error:
        raise ValueError(f"its description is damaged: {error}") from error
    for name in "score_threshold", "iou_threshold":
        check_fraction(f"its {name}", getattr(description, name))
    description.options.pop("pretrained", None)  # a file brings its own weights
    return description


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
    names = description.class_names
    detector = restored(description.model, len(names), tensors, names, description.options)
    detector.description = description
    return detector
