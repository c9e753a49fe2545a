"""The checkpoints of Megvii's YOLOX and of MMDetection, which are pickles."""

import dataclasses
import http.client
import logging
import os
import pickle
import re
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastdet.engine.files import replacing
from fastdet.engine.progress import tracked
from fastdet.models import Detector, forensics, mmdet_weights, official
from fastdet.models.blocks import imagenet_statistics
from fastdet.models.catalogue import option_of
from fastdet.models.restoring import check_dense, restored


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


def read_pickled(path: Path, stated: Mapping[str, Any]) -> Detector:
    """`stated` holds what the user says of a YOLOX's training: its `activation`, and whether it is `normalised`."""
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
    check_dense(state)
    if any(key.removeprefix("module.").startswith(("bbox_head.", "roi_head.")) for key in state):
        return _from_mmdetection(state, content.get("meta"))
    name, classes, tensors = official.convert(state)
    return _yolox(path, name, classes, tensors, stated)


def _yolox(path: Path, name: str, classes: int, tensors: dict[str, Tensor], stated: Mapping[str, Any]) -> Detector:
    """Such a file holds only tensors, so what is not stated is read from its batch norms."""
    options = {option: value for option, value in stated.items() if value is not None}
    detector = restored(name, classes, tensors, _usual_names(classes), options | {"normalised": False})
    _check_activation(path, detector, is_stated="activation" in options)
    if "normalised" not in options and forensics.saw_normalised_pixels(detector):
        logging.getLogger("fastdet").warning(
            "%s is given normalised RGB, as in ByteTrack and YOLOX before 0.1.1, since its first batch norm was "
            "trained on that; --normalised true or false overrules this",
            path,
        )
        options["normalised"] = True
    if options.get("normalised"):
        statistics = {f"backbone.{statistic}": tensor for statistic, tensor in imagenet_statistics().items()}
        return restored(name, classes, tensors | statistics, _usual_names(classes), options)
    detector.description = dataclasses.replace(detector.description, options=options)
    return detector


def _check_activation(path: Path, detector: Detector, *, is_stated: bool) -> None:
    activation = option_of(detector.description, "activation")
    better = forensics.better_activations(detector, activation)
    if better and is_stated:
        logging.getLogger("fastdet").warning(
            "%s runs with %s, as asked, but its batch norms fit %s far better", path, activation, better[0]
        )
    elif better and activation == "silu":  # Darknet-53's LeakyReLU is fixed in YOLOX's code
        raise ValueError(
            f"its batch norms show that it was trained with {' or '.join(better)}, not silu; "
            f"pass the `act` of its experiment, as in --activation {better[0]}"
        )


def _from_mmdetection(state: Mapping[str, Tensor], meta: Any) -> Detector:
    model, options, classes, names, tensors, settings, notes = mmdet_weights.convert(state, meta)
    detector = restored(model, classes, tensors, names or _usual_names(classes), options)
    detector.description = dataclasses.replace(detector.description, **settings)
    for note in notes:
        logging.getLogger("fastdet").warning("MMDetection's checkpoint: %s", note)
    return detector


def _usual_names(classes: int) -> Sequence[str] | None:
    return official.COCO_CLASSES if classes == len(official.COCO_CLASSES) else None


def official_release(model: str) -> Path:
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
            read_pickled(draft, {})  # so that a broken download is never cached
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise OSError(
                f"cannot fetch {url}: {error}. If you are offline, get it elsewhere and put it at {path}"
            ) from error
    return path
