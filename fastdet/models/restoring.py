"""Making a detector from a file. What it says of itself costs no memory until its tensors bear it out."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdet.models.catalogue import build
from fastdet.models.detector import Detector, check_fit, filled


def skeleton(model: str, classes: int, options: Mapping[str, Any]) -> Detector:
    """Give a detector whose tensors have shapes, but no memory."""
    try:
        with torch.device("meta"):
            return build(model, classes, class_names=None, **options)
    except TypeError as error:
        raise ValueError(f"its options {options!r:.200} are not those of {model}: {error}") from error


def restored(
    model: str,
    classes: int,
    tensors: Mapping[str, Tensor],
    class_names: Sequence[str] | None,
    options: Mapping[str, Any],
) -> Detector:
    check_fit(skeleton(model, classes, options), tensors)
    return filled(build(model, classes, class_names=class_names, **options), tensors)


def check_dense(tensors: Mapping[str, Tensor]) -> None:
    """A pickled tensor may be sparse, or repeat one value, and so have any shape in a few bytes."""
    for name, tensor in tensors.items():
        is_plain = tensor.layout == torch.strided and tensor.is_cpu and not (tensor.is_quantized or tensor.is_nested)
        if not is_plain or tensor.nbytes > tensor.untyped_storage().nbytes():
            raise ValueError(f"its tensor {name:.200} does not hold a value for each element; save dense tensors")
