"""MMDetection: four assigners, YOLOXHead's loss for the whole batch, and mmcv's NMS."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.integrations.mmcv_nms import nms_by_class, plain_nms
from fastdet.integrations.mmdet_yolox import StockLosses, loss_by_feat, simota_options
from fastdet.integrations.patching import Plan
from fastdet.integrations.recognition import Stock, find, recognise
from fastdet.integrations.targets import never_padding
from fastdet.ops.atss import atss_assign
from fastdet.ops.max_iou import max_iou_assign
from fastdet.ops.simota import simota_assign
from fastdet.ops.soft_label import dynamic_soft_label_assign

_ASSIGNERS = "mmdet.models.task_modules.assigners"
_SIMOTA, _SOFT_LABEL = f"{_ASSIGNERS}:SimOTAAssigner", f"{_ASSIGNERS}:DynamicSoftLabelAssigner"
_ATSS, _MAX_IOU = f"{_ASSIGNERS}:ATSSAssigner", f"{_ASSIGNERS}:MaxIoUAssigner"
_HEAD = "mmdet.models.dense_heads:YOLOXHead"

# Each replaced function, with the helpers whose maths its replacement stands in for.
_FUNCTIONS = {
    "simota": {
        f"{_SIMOTA}.assign": "b5a5b3d3543c",
        f"{_SIMOTA}.get_in_gt_and_in_center_info": "3f3a59e9fb67",
        f"{_SIMOTA}.dynamic_k_matching": "9591977f9d78",
    },
    "soft_label": {f"{_SOFT_LABEL}.assign": "4a7829d077bb", f"{_SOFT_LABEL}.dynamic_k_matching": "b787a73e45bc"},
    "atss": {f"{_ATSS}.assign": "5563a428e572", f"{_ASSIGNERS}.atss_assigner:bbox_center_distance": "24c606c35044"},
    "max_iou": {f"{_MAX_IOU}.assign": "abd1d869802d", f"{_MAX_IOU}.assign_wrt_overlaps": "2f0fcd4adee7"},
    "head": {
        f"{_HEAD}.loss_by_feat": "8785c85af9fc",
        f"{_HEAD}._get_targets_single": "7978169928da",
        f"{_HEAD}._bbox_decode": "ee7906e4b380",
    },
    "iou": {
        f"{_ASSIGNERS}:BboxOverlaps2D.__call__": "e84af5fc9781",
        f"{_ASSIGNERS}.iou2d_calculator:bbox_overlaps": "7a3104ab5dfb",
    },
    "sampler": {"mmdet.models.task_modules.samplers:PseudoSampler.sample": "f9f56d8bb450"},
    "nms": {
        "mmcv.ops.nms:batched_nms": "8e4515966546",
        "mmcv.ops.nms:nms": "7bca4e22f50d",
        "mmcv.ops.nms:NMSop.forward": "fd102034085b",
    },
}


def plan() -> Plan:
    everything = {path: code for group in _FUNCTIONS.values() for path, code in group.items()}
    version = recognise("mmdet", {"MMDetection 3.3.0": everything})
    stock_iou, assign_result = Stock(*_FUNCTIONS["iou"]), find(f"{_ASSIGNERS}:AssignResult")

    def check_of(group: str) -> Callable[[Any, Any], bool]:
        """Is the assigner stock, and the ground truth plain boxes? Subclasses may wrap `assign` itself."""
        helpers = Stock(*list(_FUNCTIONS[group])[1:])
        return lambda assigner, truth: (
            helpers.serves(assigner)
            and stock_iou.serves(assigner.iou_calculator)
            and assigner.iou_calculator.dtype is None
            and isinstance(truth.bboxes, Tensor)
        )

    def replacement(group: str, match: Callable[..., Any], background_iou: float | None) -> Callable[..., Any]:
        is_stock = check_of(group)

        def assign(self: Any, pred_instances: Any, gt_instances: Any, **others: Any) -> Any:
            if not (
                len(gt_instances.labels) and is_stock(self, gt_instances) and isinstance(pred_instances.priors, Tensor)
            ):
                return NotImplemented
            result = match(self, pred_instances, gt_instances, **others)
            if result is NotImplemented:
                return NotImplemented
            gt_inds = result.gt_index + 1
            if background_iou is None:
                gt_inds, iou = gt_inds.masked_fill_(result.ignored, -1), result.iou
            else:
                iou = result.iou.where(result.foreground, background_iou)
            # Looked up here, since the assigners of anchor boxes pass on any label, even a negative one.
            labels = pad(gt_instances.labels.long(), (1, 0), value=-1).index_select(0, result.gt_index + 1)
            return assign_result(len(gt_instances), gt_inds, iou, labels=labels)

        return assign

    stock_head, stock_sampler = Stock(*list(_FUNCTIONS["head"])[1:]), Stock(*_FUNCTIONS["sampler"])
    stock_assign, is_stock_simota = Stock(f"{_SIMOTA}.assign"), check_of("simota")

    def is_stock_head(head: Any, truths: Sequence[Any]) -> bool:
        parts = (stock_head, head), (stock_sampler, head.sampler), (stock_assign, head.assigner)
        return all(stock.serves(part) for stock, part in parts) and all(
            is_stock_simota(head.assigner, truth) for truth in truths
        )

    stock_nms = Stock(*list(_FUNCTIONS["nms"])[1:])
    return Plan(
        version,
        {
            f"{_SIMOTA}.assign": replacement("simota", _simota, -1e5),
            f"{_SOFT_LABEL}.assign": replacement("soft_label", _soft_label, -1e8),
            f"{_ATSS}.assign": replacement("atss", _atss, -1e8),
            f"{_MAX_IOU}.assign": replacement("max_iou", _max_iou, None),
            f"{_HEAD}.loss_by_feat": functools.partial(loss_by_feat, is_stock_head, StockLosses()),
            "mmcv.ops.nms:nms": functools.partial(plain_nms, stock_nms),
            "mmcv.ops.nms:batched_nms": functools.partial(nms_by_class, stock_nms),
        },
    )


def _simota(assigner: Any, predictions: Any, truth: Any, **_: Any) -> Any:
    tensors = (
        predictions.bboxes,
        predictions.scores,
        None,
        predictions.priors,
        truth.bboxes,
        never_padding(truth.labels),
    )
    return simota_assign(*tensors, from_logits=False, **simota_options(assigner))


def _soft_label(assigner: Any, predictions: Any, truth: Any, **_: Any) -> Any:
    center_of_mass = find(f"{_ASSIGNERS}.dynamic_soft_label_assigner:center_of_mass") if "masks" in truth else None
    return dynamic_soft_label_assign(
        predictions.bboxes,
        predictions.scores,
        predictions.priors,
        truth.bboxes,
        never_padding(truth.labels),
        gt_centers=center_of_mass(truth.masks) if center_of_mass else None,
        center_radius=assigner.soft_center_radius,
        topk=assigner.topk,
        iou_weight=assigner.iou_weight,
    )


def _has_regions_to_ignore(assigner: Any, regions: Any) -> bool:
    return bool(assigner.ignore_iof_thr > 0 and regions is not None and regions.bboxes.numel())


def _atss(
    assigner: Any, predictions: Any, truth: Any, num_level_priors: list[int], gt_instances_ignore: Any, **_: Any
) -> Any:
    if assigner.alpha is not None or _has_regions_to_ignore(assigner, gt_instances_ignore):
        return NotImplemented
    sizes = [int(size) for size in num_level_priors]
    return atss_assign(
        predictions.priors[:, :4], truth.bboxes, torch.zeros_like(truth.labels), level_sizes=sizes, topk=assigner.topk
    )


def _max_iou(assigner: Any, predictions: Any, truth: Any, gt_instances_ignore: Any, **_: Any) -> Any:
    # It skips a threshold for the background of any other type, and at a positive one of 0 matches every anchor.
    is_usual = isinstance(assigner.neg_iou_thr, float | tuple) and assigner.pos_iou_thr > 0
    if not is_usual or assigner.perm_repeat_gt_cfg is not None:
        return NotImplemented
    priors, valid = predictions.priors, None
    if _has_regions_to_ignore(assigner, gt_instances_ignore):
        pair, axis = (priors, gt_instances_ignore.bboxes), int(bool(assigner.ignore_wrt_candidates))
        overlaps = assigner.iou_calculator(*(pair if axis else pair[::-1]), mode="iof")
        valid = ~(overlaps.amax(axis) > assigner.ignore_iof_thr)
    result = max_iou_assign(
        priors,
        truth.bboxes,
        torch.zeros_like(truth.labels),
        positive_iou=assigner.pos_iou_thr,
        negative_iou=assigner.neg_iou_thr,
        low_quality_iou=assigner.min_pos_iou if assigner.match_low_quality else None,
        all_ties=bool(assigner.gt_max_assign_all),
        valid=valid,
    )
    return result if valid is None else result._replace(iou=result.iou.where(valid, -1))
