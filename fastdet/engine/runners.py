"""A network with its post-processing, on PyTorch or on ONNX Runtime."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.contract.common import check_choice
from fastdet.contract.postprocess import Detections
from fastdet.engine.onnx_metadata import built_in_options, check_graph
from fastdet.engine.weights import Weights, adjusted, detector_of, parse_description, skeleton_of
from fastdet.models import Description, Detector, for_inference

PRECISIONS = ("float32", "bfloat16", "float16")
OVERFLOWED = -1  # in place of an image's count of detections


class Runner(NamedTuple):
    description: Description
    detect: Callable[..., Detections]  # (images [B, 3, H, W] uint8, **postprocess options)
    size: tuple[int, int] | None  # the only one that it takes
    built_in: dict[str, Any]  # postprocess options that an export has fixed
    device: torch.device = torch.device("cpu")  # where it takes the images


def open_runner(
    weights: Weights,
    model: str | None,
    names: Sequence[str] | None,
    device: torch.device,
    precision: str,
    stated: Mapping[str, Any],
) -> Runner:
    check_choice("precision", precision, PRECISIONS)
    if isinstance(weights, str | Path) and Path(weights).suffix.lower() == ".onnx":
        if precision != "float32":
            raise ValueError(
                f"precision is {precision}, but an ONNX file runs in float32, as it was exported; "
                "leave precision out, or give the weights that it was exported from"
            )
        runner = open_onnx(Path(weights).expanduser(), device)
        return runner._replace(description=adjusted(runner.description, model, names, **stated))
    if precision == "bfloat16" and device.type == "cuda":
        with torch.cuda.device(device):
            if not torch.cuda.is_bf16_supported(including_emulation=False):
                raise ValueError(f"precision is bfloat16, which {torch.cuda.get_device_name()} lacks; use float16")
    detector, description = detector_of(weights, model, names, **stated)
    dtype = getattr(torch, precision)
    folded = for_inference(detector, device, dtype=dtype)
    detect = folded.predict if dtype == torch.float32 else functools.partial(predict_in_half, folded, dtype)
    return Runner(description, detect, None, {}, device)


def predict_in_half(detector: Detector, dtype: torch.dtype, images: Tensor, **options: Any) -> Detections:
    """The layers run under autocast, as in training. Every model decodes in float32."""
    with torch.autocast(images.device.type, dtype):
        outputs = detector(images)
        found = detector.detect(outputs, (images.shape[2], images.shape[3]), **detector.thresholds() | options)
    if dtype == torch.float16:  # an overflow gives NaN scores, which would pass for an image without objects
        totals = torch.stack([output.sum(dtype=torch.float32) for output in outputs])
        found.counts.masked_fill_(~totals.isfinite().all(), OVERFLOWED)
    return found


def choose_device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        device = torch.device(f"cuda:{name}" if name.isdecimal() else name.lower())
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"the device {name!r} is not available; use cpu, cuda, cuda:N or mps") from error
    return device


@contextlib.contextmanager
def tuning_convolutions() -> Iterator[None]:
    """Let cuDNN time its algorithms for each shape. `cudnn.flags` would also reset the caller's other flags."""
    was_tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = was_tuning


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
        description, built_in = parse_description(metadata), built_in_options(metadata)
        shell = skeleton_of(description)  # it only decodes
        check_graph(session, description, built_in, shell)
    except Exception as error:  # its errors have no common type
        raise ValueError(f"cannot load {path}: {error}") from error

    def run(images: Tensor) -> list[Tensor]:
        outputs = list(map(torch.from_numpy, session.run(None, {"images": images.contiguous().float().numpy()})))
        if built_in and (outputs[2] >= len(description.class_names)).any():  # behind NMS, no shape counts the classes
            raise ValueError(f"{path} is damaged: it detects more classes than it names; export it again")
        return outputs

    size = description.preprocessing.size
    if built_in:
        return Runner(description, functools.partial(_narrowed, run), size, built_in)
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
