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
from fastdet.models import Detector, mmdet_weights, official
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


def read_pickled(path: Path) -> Detector:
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
    detector = restored(name, classes, tensors, _usual_names(classes), {})
    if official.looks_normalised(tensors):
        logging.getLogger("fastdet").warning(
            "%s looks trained on normalised RGB, as before YOLOX 0.1.1, but fastdet gives it BGR from 0 to 255", path
        )
    return detector


def _from_mmdetection(state: Mapping[str, Tensor], meta: Any) -> Detector:
    model, options, classes, names, tensors, iou_threshold = mmdet_weights.convert(state, meta)
    detector = restored(model, classes, tensors, names or _usual_names(classes), options)
    if iou_threshold:
        detector.description = dataclasses.replace(detector.description, iou_threshold=iou_threshold)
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
            read_pickled(draft)  # so that a broken download is never cached
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise OSError(
                f"cannot fetch {url}: {error}. If you are offline, get it elsewhere and put it at {path}"
            ) from error
    return path
