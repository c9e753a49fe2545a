"""MMDetection's YOLOXHead: its loss for the whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdet.contract.assignment import Assignment
from fastdet.contract.yolox_loss import HeadOutputs, YoloxTargets
from fastdet.integrations.recognition import Stock, StockLoss, find, fingerprint
from fastdet.integrations.targets import never_padding, soft_targets
from fastdet.ops.simota import simota_assign
from fastdet.ops.yolox_loss import decode_yolox, yolox_losses

_LOSSES = "mmdet.models.losses"
_IOU_LOSS = {f"{_LOSSES}:IoULoss.forward": "16ba1ac55ffc", f"{_LOSSES}.iou_loss:iou_loss.__wrapped__": "d22b8e0cade1"}
_L1_LOSS = {
    f"{_LOSSES}:L1Loss.forward": "e1087d846beb",
    f"{_LOSSES}.smooth_l1_loss:l1_loss.__wrapped__": "4c1a2b9b0bd8",
}
_BCE = f"{_LOSSES}.cross_entropy_loss:binary_cross_entropy"
_CROSS_ENTROPY = {f"{_LOSSES}:CrossEntropyLoss.forward": "33838df4051e", _BCE: "a74c0c2e79bf"}
_L1_TARGET = "mmdet.models.dense_heads:YOLOXHead._get_l1_target"
_NEGLIGIBLE_IOU = 1e-6  # IoULoss clamps at its eps, and the square of this is lost beside 1


def simota_options(assigner: Any) -> dict[str, Any]:
    weights = {"iou_weight": assigner.iou_weight, "cls_weight": assigner.cls_weight}
    return {"center_radius": assigner.center_radius, "topk": assigner.candidate_topk, **weights}


class StockLosses:
    """The loss modules of the YOLOX configs."""

    def __init__(self) -> None:
        self._iou_loss, self._l1_loss = StockLoss(known=_IOU_LOSS), StockLoss(known=_L1_LOSS)
        self._cross_entropy, self._bce = StockLoss(known=_CROSS_ENTROPY), find(_BCE)
        self._l1_target = Stock(_L1_TARGET) if fingerprint(_L1_TARGET) == "39cb533e4ff7" else None

    def serve(self, head: Any) -> bool:
        """Whether the fused loss gives what the head's loss modules would."""
        bce = {"cls_criterion": self._bce, "reduction": "sum", "class_weight": None, "ignore_index": None}
        has_stock_l1 = not head.use_l1 or (
            self._l1_loss.serves(head.loss_l1, reduction="sum") and self._l1_target and self._l1_target.serves(head)
        )
        return bool(
            has_stock_l1
            and self._cross_entropy.serves(head.loss_cls, **bce)
            and self._cross_entropy.serves(head.loss_obj, **bce)
            and self._iou_loss.serves(head.loss_bbox, mode="square", reduction="sum")
            and head.loss_bbox.eps <= _NEGLIGIBLE_IOU
        )


def loss_by_feat(
    is_stock_head: Callable[[Any, Sequence[Any]], bool],
    stock_losses: StockLosses,
    self: Any,
    cls_scores: Sequence[Tensor],  # [B, C, H, W] for each level
    bbox_preds: Sequence[Tensor],
    objectnesses: Sequence[Tensor],
    batch_gt_instances: Sequence[Any],
    **_: Any,
) -> Any:
    head = self
    if not is_stock_head(head, batch_gt_instances):
        return NotImplemented
    sizes, device = [level.shape[2:] for level in cls_scores], cls_scores[0].device
    priors = torch.cat(head.prior_generator.grid_priors(sizes, device=device, with_stride=True))
    cls, reg, obj = map(_flatten, (cls_scores, bbox_preds, objectnesses))
    anchors = torch.cat([priors[:, :2] + priors[:, 2:] * 0.5, priors[:, 2:]], -1)
    labels = [image.labels for image in batch_gt_instances]
    truth = (
        [image.bboxes for image in batch_gt_instances],
        never_padding(torch.cat(labels)).float().split([len(own) for own in labels]),
    )
    boxes = decode_yolox(reg.detach(), anchors)
    result = simota_assign(boxes, cls, obj, anchors, *truth, **simota_options(head.assigner))
    if not stock_losses.serve(head):
        return _losses_by_modules(head, result, priors.to(cls.dtype), reg, cls, obj)

    targets = YoloxTargets.of(result, anchors, "xyxy", "iou_squared", 1.0, bool(head.use_l1))
    box_loss, obj_loss, cls_loss, l1_loss = yolox_losses(HeadOutputs(reg, cls, obj), targets, _count(result))[1:5]
    losses = {"loss_cls": cls_loss, "loss_bbox": box_loss, "loss_obj": obj_loss}
    if head.use_l1:
        losses["loss_l1"] = l1_loss
    return {name: loss * getattr(head, name).loss_weight for name, loss in losses.items()}


def _count(result: Assignment) -> Tensor:
    """The number of positives, as the mean over the ranks."""
    count: Tensor = find("mmdet.utils:reduce_mean")(result.num_positives.sum().float())
    return count


def _losses_by_modules(head: Any, result: Assignment, priors: Tensor, reg: Tensor, cls: Tensor, obj: Tensor) -> Any:
    """The head's own loss modules see all the positives at once, so whatever they are, they keep their maths."""
    image, anchor = result.foreground.nonzero(as_tuple=True)
    if not len(image):
        return NotImplemented
    count = _count(result).clamp(min=1)
    own_reg, own_priors, boxes = reg[image, anchor], priors[anchor], result.boxes[image, anchor]
    targets = soft_targets(result.labels[image, anchor], result.iou[image, anchor], head.num_classes, cls.dtype)
    losses = {
        "loss_cls": head.loss_cls(cls[image, anchor], targets),
        "loss_bbox": head.loss_bbox(head._bbox_decode(own_priors, own_reg), boxes),
        "loss_obj": head.loss_obj(obj.reshape(-1, 1), result.foreground.view(-1, 1).to(obj.dtype)),
    }
    if head.use_l1:
        losses["loss_l1"] = head.loss_l1(own_reg, head._get_l1_target(torch.zeros_like(own_reg), boxes, own_priors))
    return {name: loss / count for name, loss in losses.items()}


def _flatten(levels: Sequence[Tensor]) -> Tensor:  # [B, K, H, W] each -> [B, A, K]
    """Join them in the layout that they have: the kernels read either, and transposing takes longer than they do."""
    if levels[0].stride(1) == 1:
        return torch.cat([level.flatten(2).mT for level in levels], 1)
    return torch.cat([level.flatten(2) for level in levels], 2).mT
