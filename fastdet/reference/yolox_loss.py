import torch
from torch import Tensor
from torch.nn.functional import softplus

from fastdet.contract import yolox_loss as contract
from fastdet.contract.yolox_loss import HeadOutputs, YoloxTargets
from fastdet.reference.iou import box_iou, to_corners


def decode_yolox(pred_reg: Tensor, anchors: Tensor, *, box_format: str = "xyxy") -> Tensor:
    """See `fastdet.losses.decode_yolox`."""
    contract.check_decoding(pred_reg, anchors, box_format)
    return _decode(pred_reg.float(), anchors.float(), box_format).contiguous()


def yolox_losses(outputs: HeadOutputs, targets: YoloxTargets, counts: Tensor) -> tuple[Tensor, ...]:
    """See `fastdet.ops.yolox_loss.yolox_losses`."""
    contract.check(outputs, targets, counts)
    reg, decoded, cls, obj = outputs.split()
    is_real, index = targets.positive_index >= 0, targets.positive_index.clamp(min=0).long()
    normalizer = counts.sum().float().clamp(min=1)

    def at_positives(rows: Tensor) -> Tensor:
        """Padding is replaced before any arithmetic. Masking its loss would not do: 0 times infinity is NaN."""
        picked = rows.gather(-2, index[..., None].expand(*index.shape, rows.shape[-1]))
        return picked.where(is_real[..., None], 0).float()

    def mean(per_positive: Tensor) -> Tensor:
        return per_positive.where(is_real, 0).sum() / normalizer

    anchors = targets.anchors.float()[index]  # padding borrows anchor 0, whose stride keeps it finite
    corners = to_corners(at_positives(targets.boxes), targets.box_format)
    if decoded is not None:
        predicted = to_corners(at_positives(decoded), "cxcywh")
    elif reg is not None:
        predicted = _decode(at_positives(reg), anchors, "xyxy")
    score = box_iou(predicted, corners, kind=targets.box_loss.removesuffix("_squared"), aligned=True)
    box = targets.box_weight * mean(1 - (score.square() if targets.box_loss == "iou_squared" else score))

    l1 = torch.zeros_like(box)
    if targets.use_l1 and reg is not None:
        l1 = mean((at_positives(reg) - encode_yolox(corners, anchors)).abs().sum(-1))

    is_label = targets.labels.gather(-1, index)[..., None] == torch.arange(cls.shape[-1], device=cls.device)
    classes = mean(_bce(at_positives(cls), is_label * at_positives(targets.iou[..., None])).sum(-1))
    objectness = _bce(obj.float(), (targets.labels >= 0).float()).sum() / normalizer
    return box + objectness + classes + l1, box, objectness, classes, l1, normalizer


def _bce(logits: Tensor, target: Tensor) -> Tensor:
    """Unlike torch's, it gives 0 for an infinite logit on its target's side."""
    return target * softplus(-logits.where(target != 0, 0)) + (1 - target) * softplus(logits.where(target != 1, 0))


def _decode(reg: Tensor, anchors: Tensor, box_format: str) -> Tensor:
    """It works, and leaves its result, channel first: arithmetic over a last dimension of 2 is many times slower."""
    (shift, log_size), columns = reg.mT.contiguous().split(2, -2), anchors.mT.contiguous()
    stride = columns[..., 2:, :]
    center, size = shift * stride + (columns[..., :2, :] - stride / 2), log_size.exp() * stride
    if box_format == "cxcywh":
        return torch.cat([center, size], -2).mT
    half = size / 2
    return torch.cat([center - half, size if box_format == "xywh" else center + half], -2).mT


def encode_yolox(corners: Tensor, anchors: Tensor) -> Tensor:
    """Give the regression that decodes to these xyxy boxes."""
    (low, high), stride = corners.split(2, -1), anchors[..., 2:]
    shift = ((low + high) / 2 - (anchors[..., :2] - stride / 2)) / stride
    return torch.cat([shift, ((high - low) / stride + 1e-8).log()], -1)
