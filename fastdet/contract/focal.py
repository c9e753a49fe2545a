from torch import Tensor

from fastdet.contract.common import check_counts, check_shape, check_tensors, shape_text

MAX_GAMMA = 100


def check(pred_cls: Tensor, labels: Tensor, quality: Tensor | None, gamma: float) -> None:
    if not 0 <= gamma <= MAX_GAMMA:
        raise ValueError(f"gamma is {gamma} but must be from 0 to {MAX_GAMMA}")
    check_tensors(pred_cls=pred_cls, labels=labels, quality=quality)
    if pred_cls.dim() not in (2, 3):
        raise ValueError(f"pred_cls has shape {shape_text(pred_cls)} but must be [B, A, C] or [A, C]")
    check_shape("labels", labels, pred_cls.shape[:-1], "one for each anchor, negative for the background")
    if quality is not None:
        check_shape("quality", quality, labels.shape, "one for each of labels")
    check_counts(anchors=pred_cls.shape[-2], classes=pred_cls.shape[-1])
