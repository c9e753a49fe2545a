"""YOLOX: the loss for the whole batch, get_assignments and postprocess."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdet.contract.assignment import Assignment
from fastdet.contract.yolox_loss import HeadOutputs, YoloxTargets
from fastdet.integrations.patching import Plan
from fastdet.integrations.recognition import (
    Fingerprints,
    Stock,
    StockLoss,
    fingerprint,
    recognise,
    torchvision_nms_is_stock,
)
from fastdet.integrations.targets import never_padding, soft_targets
from fastdet.ops.postprocess import postprocess
from fastdet.ops.simota import simota_assign
from fastdet.ops.yolox_loss import yolox_losses
from fastdet.reference.iou import to_corners

_MODULE = "yolox.models.yolo_head"
_POSTPROCESS = "yolox.utils.boxes:postprocess"
_BOX_WEIGHT = 5.0


class Variant(NamedTuple):
    head: str
    candidates: str
    methods: Fingerprints  # of the head
    postprocess: str = "f8b268ee1b76"
    is_bytetrack: bool = False
    iou_loss_class: str = "IOUloss"
    iou_loss: str = "d702b90a8bd2"  # its forward

    def path(self, method: str) -> str:
        return f"{_MODULE}:{self.head}.{method}"

    def head_functions(self) -> dict[str, str]:
        return {self.path(name): code for name, code in self.methods.items()} | {
            f"{_MODULE}:bboxes_iou": "02630af63c4c"
        }


VARIANTS = {
    "Megvii's YOLOX 0.3.0": Variant(
        "YOLOXHead",
        "box_or_center",
        {
            "get_losses": "787045e521e6",
            "get_assignments": "f02328cc5def",
            "get_in_boxes_info": "11b7a324fbc7",
            "dynamic_k_matching": "6f30e65ca00d",
        },
    ),
    "Megvii's YOLOX main": Variant(
        "YOLOXHead",
        "center",
        {
            "get_losses": "2598448a3bb2",
            "get_assignments": "833ab40daedf",
            "get_geometry_constraint": "6febaf0a7aaf",
            "simota_matching": "2b639f536908",
        },
    ),
    "pixeltable-yolox 0.4.3": Variant(
        "YoloxHead",
        "center",
        {
            "get_losses": "2598448a3bb2",
            "get_assignments": "833ab40daedf",
            "get_geometry_constraint": "6febaf0a7aaf",
            "simota_matching": "a3a83611e417",
        },
        iou_loss_class="IouLoss",
    ),
    "ByteTrack's YOLOX": Variant(
        "YOLOXHead",
        "box_or_center",
        {
            "get_losses": "5cd3c5bab435",
            "get_assignments": "543a22ffbece",
            "get_in_boxes_info": "af6e51901ba5",
            "dynamic_k_matching": "64f82ea1c505",
        },
        postprocess="01a562e6abf5",
        is_bytetrack=True,
        iou_loss="0fda787e89af",
    ),
}


def plan() -> Plan:
    version = recognise(
        "yolox", {name: v.head_functions() | {_POSTPROCESS: v.postprocess} for name, v in VARIANTS.items()}
    )
    variant = VARIANTS[version]
    rule = _Rule(variant)
    return Plan(
        version,
        {
            variant.path("get_losses"): functools.partial(_get_losses, rule),
            variant.path("get_assignments"): functools.partial(_get_assignments, rule),
            _POSTPROCESS: _postprocess,
        },
    )


class _Rule:
    """How one variant assigns, and the code of its own that this stands in for."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant
        callers = variant.path("get_losses"), variant.path("get_assignments")
        self.helpers = Stock(*(path for path in variant.head_functions() if path not in callers))
        self.assigner = Stock(variant.path("get_assignments"))
        iou_loss = f"yolox.models.losses:{variant.iou_loss_class}.forward"
        self._iou_loss = StockLoss(known={iou_loss: variant.iou_loss})
        self._bce, self._l1 = StockLoss("torch.nn:BCEWithLogitsLoss.forward"), StockLoss("torch.nn:L1Loss.forward")
        l1_target = variant.path("get_l1_target")
        self._l1_target = Stock(l1_target) if fingerprint(l1_target) == "30bc63be8774" else None

    def stock_box_loss(self, head: Any) -> str | None:
        """Name the head's box loss, if the fused loss gives what all its loss modules would."""
        has_stock_l1 = not head.use_l1 or (
            self._l1.serves(head.l1_loss, reduction="none") and self._l1_target and self._l1_target.serves(head)
        )
        has_stock_bce = self._bce.serves(head.bcewithlog_loss, reduction="none", weight=None, pos_weight=None)
        if not (has_stock_l1 and has_stock_bce and self._iou_loss.serves(head.iou_loss, reduction="none")):
            return None
        if head.iou_loss.loss_type == "giou" and not self.variant.is_bytetrack:  # whose GIoU has another formula
            return "giou"
        return "iou_squared" if head.iou_loss.loss_type == "iou" else None

    def assign(
        self, predictions: tuple[Tensor, ...], anchors: Tensor, boxes: Tensor, labels: Tensor, images: Any
    ) -> Assignment:
        centers = None
        if self.variant.is_bytetrack:  # its boxes may leave the image
            height, width = images.shape[2:]
            centers = torch.stack([boxes[..., 0].clamp(0, width), boxes[..., 1].clamp(0, height)], -1)
        options: dict[str, Any] = {"box_format": "cxcywh", "candidates": self.variant.candidates, "gt_centers": centers}
        return simota_assign(predictions[0], predictions[1], predictions[2], anchors, boxes, labels, **options)


def _anchors_of(grid: Tensor) -> Tensor:
    """`grid` is [3, A]: the column, row and stride of each cell."""
    grid = grid.float()
    return torch.cat([(grid[:2] + 0.5) * grid[2], grid[2:]]).T


def _get_assignments(
    rule: _Rule,
    self: Any,
    batch_idx: int,
    gt_bboxes_per_image: Tensor,
    gt_classes: Tensor,
    bboxes_preds_per_image: Tensor,
    expanded_strides: Tensor,
    x_shifts: Tensor,
    y_shifts: Tensor,
    cls_preds: Tensor,
    obj_preds: Tensor,
    imgs: Tensor | None = None,
    **_: Any,
) -> Any:
    if not rule.helpers.serves(self):
        return NotImplemented
    predictions = bboxes_preds_per_image, cls_preds[batch_idx], obj_preds[batch_idx]
    anchors = _anchors_of(torch.cat([x_shifts, y_shifts, expanded_strides]))
    result = rule.assign(predictions, anchors, gt_bboxes_per_image, never_padding(gt_classes), imgs)
    positives = result.positive_index[: int(result.num_positives)]
    matched = result.gt_index[positives]
    return gt_classes[matched], result.foreground, result.iou[positives], matched, len(positives)


def _get_losses(
    rule: _Rule,
    self: Any,
    imgs: Tensor,
    x_shifts: list[Tensor],
    y_shifts: list[Tensor],
    expanded_strides: list[Tensor],
    labels: Tensor,  # [B, G, 5 or more]: class, cxcywh; rows of 0 pad
    outputs: Tensor,  # [B, A, 5 + C]
    origin_preds: list[Tensor],
    dtype: torch.dtype,
    **_: Any,
) -> Any:
    if not (rule.helpers.serves(self) and rule.assigner.serves(self)):
        return NotImplemented
    counts = ((labels[..., :5] if rule.variant.is_bytetrack else labels).sum(2) > 0).sum(1)
    classes = never_padding(labels[..., 0]).where(
        torch.arange(labels.shape[1], device=labels.device) < counts[:, None], -1
    )
    grid = torch.cat([torch.cat(levels, 1) for levels in (x_shifts, y_shifts, expanded_strides)])
    plain, anchors = outputs.detach(), _anchors_of(grid)
    result = rule.assign((plain[..., :4], plain[..., 5:], plain[..., 4]), anchors, labels[..., 1:5], classes, imgs)
    reg = torch.cat(origin_preds, 1) if self.use_l1 else None
    if not (box_loss := rule.stock_box_loss(self)):
        return _losses_by_modules(self, result, grid, labels, outputs, reg, dtype, counts.sum())

    targets = YoloxTargets.of(result, anchors, "cxcywh", box_loss, _BOX_WEIGHT, bool(self.use_l1))
    total, box, obj, cls, l1, positives = yolox_losses(HeadOutputs(reg, decoded=outputs), targets, result.num_positives)
    per_object = positives / counts.sum().clamp(min=1)
    # YOLOX gives that as a number, for which only a CPU need not wait.
    return total, box, obj, cls, l1 if self.use_l1 else 0.0, per_object.item() if per_object.is_cpu else per_object


def _losses_by_modules(
    head: Any,
    result: Assignment,
    grid: Tensor,
    labels: Tensor,
    outputs: Tensor,
    reg: Tensor | None,
    dtype: torch.dtype,
    object_count: Tensor,
) -> tuple[Any, ...]:
    """The head's own loss modules see all the positives at once, so whatever they are, they keep their maths."""
    image, anchor = result.foreground.nonzero(as_tuple=True)
    objects = float(object_count)  # now, while the device has nothing else to finish
    count, (pred_boxes, pred_obj, pred_cls) = max(len(image), 1), _pick(outputs, image, anchor)
    boxes = labels[image, result.gt_index[image, anchor], 1:5]
    targets = soft_targets(result.labels[image, anchor], result.iou[image, anchor], head.num_classes, outputs.dtype)
    box = _BOX_WEIGHT * (head.iou_loss(pred_boxes, boxes).sum() / count)
    obj = head.bcewithlog_loss(pred_obj, result.foreground.view(-1, 1).to(dtype)).sum() / count
    cls = head.bcewithlog_loss(pred_cls, targets).sum() / count
    l1 = 0.0
    if reg is not None:
        x, y, stride = grid[:, anchor]
        encoded = head.get_l1_target(outputs.new_zeros(len(boxes), 4), boxes, stride, x_shifts=x, y_shifts=y)
        l1 = head.l1_loss(reg[image, anchor], encoded).sum() / count
    return box + obj + cls + l1, box, obj, cls, l1, count / max(objects, 1)


def _pick(outputs: Tensor, image: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Give the positives' boxes, every objectness, and the positives' classes.

    In one gather: the backward pass of each slice would fill a gradient the size of all the outputs.
    """
    _, anchors, width = outputs.shape
    places = (image * anchors + anchor)[:, None] * width + torch.arange(width, device=outputs.device)
    parts = places[:, :4], torch.arange(4, outputs.numel(), width, device=outputs.device)[:, None], places[:, 5:]
    picked = outputs.reshape(-1).gather(0, torch.cat([part.flatten() for part in parts]))
    boxes, obj, cls = picked.split([part.numel() for part in parts])
    return boxes.view(parts[0].shape), obj.view(parts[1].shape), cls.view(parts[2].shape)


def _postprocess(
    prediction: Tensor, num_classes: int, conf_thre: float, nms_thre: float, class_agnostic: bool = False, **_: Any
) -> Any:
    if not torchvision_nms_is_stock():
        return NotImplemented
    corners = to_corners(prediction[..., :4], "cxcywh")
    found = postprocess(
        corners,
        prediction[..., 5 : 5 + num_classes],
        prediction[..., 4],
        from_logits=False,
        score_threshold=conf_thre,
        iou_threshold=nms_thre,
        max_detections=None,
        class_agnostic=bool(class_agnostic),
    )
    prediction[..., :4] = corners  # YOLOX leaves its input so, and callers may count on that
    image, anchor = torch.arange(len(prediction), device=prediction.device)[:, None], found.anchor_index
    scores = prediction[image, anchor, 5 + found.labels]
    rows = torch.cat([prediction[image, anchor, :5], scores[..., None], found.labels[..., None].float()], -1)
    return [own[:count] if count else None for own, count in zip(rows, found.counts.tolist(), strict=True)]
