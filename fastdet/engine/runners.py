"""A network with its post-processing, on PyTorch or on ONNX Runtime."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.contract.postprocess import Detections
from fastdet.data.memory import keep_freed_memory
from fastdet.engine.weights import Weights, adjusted, detector_of, parse_description
from fastdet.models import Description, build, for_inference

BUILT_IN_KEY = "fastdet.postprocess"


class Runner(NamedTuple):
    description: Description
    detect: Callable[..., Detections]  # (images [B, 3, H, W] uint8, **postprocess options)
    size: tuple[int, int] | None  # the only one that it takes
    built_in: dict[str, Any]  # postprocess options that an export has fixed


def open_runner(weights: Weights, model: str | None, names: Sequence[str] | None, device: torch.device) -> Runner:
    if isinstance(weights, str | Path) and Path(weights).suffix.lower() == ".onnx":
        runner = open_onnx(Path(weights).expanduser(), device)
        return runner._replace(description=adjusted(runner.description, model, names))
    detector, description = detector_of(weights, model, names)
    folded = for_inference(detector, device)
    keep_freed_memory(32 << 20)  # as far as glibc would go by itself: the process may be the caller's
    return Runner(description, lambda images, **options: folded.predict(images.to(device), **options), None, {})


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = torch.device(f"cuda:{name}" if name.isdecimal() else name.lower())
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"the device {name!r} is not available; use cpu, cuda, cuda:N or mps") from error
    return device


def open_onnx(path: Path, device: torch.device) -> Runner:
    import onnxruntime

    if not path.is_file():
        raise FileNotFoundError(f"there is no weights file {path}")
    settings, providers = onnxruntime.SessionOptions(), list[Any](["CPUExecutionProvider"])
    settings.intra_op_num_threads = torch.get_num_threads()
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
    try:
        session = onnxruntime.InferenceSession(path, settings, providers)
        metadata = session.get_modelmeta().custom_metadata_map
        description = parse_description(metadata)
    except Exception as error:  # its errors have no common type
        raise ValueError(f"cannot load {path}: {error}") from error

    def run(images: Tensor) -> list[Tensor]:
        return list(map(torch.from_numpy, session.run(None, {"images": images.contiguous().float().numpy()})))

    size = description.preprocessing.size
    if built_in := json.loads(metadata.get(BUILT_IN_KEY, "{}")):
        return Runner(description, functools.partial(_narrowed, run), size, built_in)
    with torch.device("meta"):  # it only decodes
        shell = build(description.model, len(description.class_names), **description.options)
    return Runner(description, lambda images, **options: shell.detect(tuple(run(images)), size, **options), size, {})


def _narrowed(
    run: Callable[[Tensor], list[Tensor]],
    images: Tensor,
    *,
    score_threshold: float,
    max_detections: int,
    classes: list[int] | None,
    **_: Any,
) -> Detections:
    """Filtering after NMS gives the same as before it, since a box suppresses only lower scores of its class."""
    fields = run(images)[:4]
    scores, labels = fields[1:3]
    wanted = (scores >= score_threshold) & (
        labels >= 0 if classes is None else torch.isin(labels, torch.tensor(classes))
    )
    order = (~wanted).byte().argsort(dim=1, stable=True)[:, :max_detections]
    images_index = torch.arange(len(order))[:, None]
    return Detections._make(
        [*(field[images_index, order] for field in fields), wanted.sum(1).clamp(max=max_detections)]
    )


def check_built_in(runner: Runner, options: dict[str, Any]) -> None:
    if not (built_in := runner.built_in):
        return
    conflicts = {
        f"a score under {built_in['score_threshold']}": options["score_threshold"] < built_in["score_threshold"],
        f"an nms other than {built_in['iou_threshold']}": options["iou_threshold"] != built_in["iou_threshold"],
        f"more than {built_in['max_detections']} detections": options["max_detections"] > built_in["max_detections"],
        "agnostic": options["class_agnostic"] != built_in["class_agnostic"],
        "classes, being agnostic": options["class_agnostic"] and options["classes"] is not None,
    }
    if asked := [what for what, conflicts in conflicts.items() if conflicts]:
        raise ValueError(
            f"the file was exported with its NMS built in, and cannot give {asked[0]}; export it again, or with --raw"
        )
