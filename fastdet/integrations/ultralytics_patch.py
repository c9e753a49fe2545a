"""Ultralytics: the task-aligned assigner, non_max_suppression, and the script that its DDP workers run."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.integrations.patching import Plan
from fastdet.integrations.recognition import Stock, recognise, torchvision_nms_is_stock
from fastdet.integrations.targets import never_padding, soft_targets
from fastdet.ops.postprocess import postprocess
from fastdet.ops.task_aligned import task_aligned_assign

_TAL = "ultralytics.utils.tal"
_ASSIGN = f"{_TAL}:TaskAlignedAssigner._forward"
_NMS = "ultralytics.utils.nms:non_max_suppression"
_DDP_SCRIPT = "ultralytics.utils.dist:generate_ddp_file"
_REPLACED = {_ASSIGN: "2e996e6394c7", _NMS: "6b0178746805", _DDP_SCRIPT: "fcf0a13fd092"}
_HELPERS = {
    f"{_TAL}:TaskAlignedAssigner.get_pos_mask": "e4dfcdbb3ce9",
    f"{_TAL}:TaskAlignedAssigner.get_box_metrics": "9c5153b4b980",
    f"{_TAL}:TaskAlignedAssigner.pair_overlaps": "0749040964ef",
    f"{_TAL}:TaskAlignedAssigner.iou_calculation": "6eb8e7e1d004",
    f"{_TAL}:TaskAlignedAssigner.select_topk_candidates": "981adf69ff48",
    f"{_TAL}:TaskAlignedAssigner.get_targets": "513822de9d73",
    f"{_TAL}:TaskAlignedAssigner.select_candidates_in_gts": "b9ba63890147",
    f"{_TAL}:TaskAlignedAssigner.select_highest_overlaps": "294e13357a11",
    f"{_TAL}:bbox_iou": "c30217fbbb22",
    f"{_TAL}:xyxy2xywh": "3da3717a929b",
    f"{_TAL}:xywh2xyxy": "8be5fbce19d8",
}
_NMS_HELPERS = {"ultralytics.utils.nms:TorchNMS.nms": "78ebd1bd5d32", "ultralytics.utils.nms:xywh2xyxy": "8be5fbce19d8"}


def plan() -> Plan:
    version = recognise("ultralytics", {"Ultralytics 8.4.190": _REPLACED | _HELPERS | _NMS_HELPERS})
    assign = functools.partial(_assign, Stock(*_HELPERS))
    suppress = functools.partial(_non_max_suppression, Stock(*_NMS_HELPERS))
    return Plan(version, {_ASSIGN: assign, _NMS: suppress, _DDP_SCRIPT: _generate_ddp_file})


def _assign(
    helpers: Stock,
    self: Any,
    pd_scores: Tensor,  # [B, A, C], probabilities
    pd_bboxes: Tensor,
    anc_points: Tensor,  # [A, 2]
    gt_labels: Tensor,  # [B, G, 1]
    gt_bboxes: Tensor,
    mask_gt: Tensor,  # [B, G, 1]
    extra: dict[str, Any],
    **_: Any,
) -> Any:
    if extra or self.eps != 1e-9 or not helpers.serves(self):
        return NotImplemented
    labels = gt_labels[..., 0].long()
    result = task_aligned_assign(
        pd_bboxes,
        pd_scores,
        pad(anc_points, (0, 1)),
        gt_bboxes,
        never_padding(labels).where(mask_gt[..., 0].bool(), -1),
        from_logits=False,
        topk=self.topk,
        alpha=self.alpha,
        beta=self.beta,
        min_size=self.stride_val,
        final_topk=None if self.topk2 == self.topk else self.topk2,
    )
    gt_index = result.gt_index.clamp_(min=0)  # its background has the first box and label
    target_labels = labels.clamp(min=0).gather(1, gt_index)
    target_boxes = gt_bboxes.gather(1, gt_index[..., None].expand(-1, -1, 4))
    target_scores = soft_targets(target_labels, result.score, self.num_classes, pd_bboxes.dtype)
    return target_labels, target_boxes, target_scores, result.foreground, gt_index


def _non_max_suppression(
    helpers: Stock,
    prediction: Any,  # [B, 4 + C + extras, A]
    conf_thres: float,
    iou_thres: float,
    classes: Any,
    agnostic: bool,
    multi_label: bool,
    max_det: int | None,
    nc: int,
    max_nms: int,
    max_wh: int,
    rotated: bool,
    end2end: bool,
    return_idxs: bool,
    **_: Any,
) -> Any:
    prediction = prediction[0] if isinstance(prediction, list | tuple) else prediction
    if rotated or end2end or prediction.shape[-1] == 6 or not 0 <= conf_thres < 1 or max_det is None:
        return NotImplemented
    is_detached_float32_enough = prediction.dtype != torch.float64 and not (
        prediction.requires_grad and torch.is_grad_enabled()
    )
    if not (is_detached_float32_enough and helpers.serves() and torchvision_nms_is_stock()):
        return NotImplemented
    rows = prediction.mT
    nc = nc or rows.shape[-1] - 4
    scores, threshold = rows[..., 4 : 4 + nc], torch.tensor(conf_thres, dtype=prediction.dtype)
    found = postprocess(
        rows[..., :4],
        scores,
        from_logits=False,
        score_threshold=float(threshold.nextafter(threshold + 1)),  # its test is strict
        iou_threshold=iou_thres,
        max_detections=min(max_det, scores[0].numel() if len(scores) else 0),
        class_agnostic=bool(agnostic) or not max_wh,
        multi_label=bool(multi_label),
        classes=classes,
        box_format="cxcywh",
    )
    if rows.shape[1] * (nc if multi_label else 1) > max_nms and _reaches_past(max_nms, scores, found.scores):
        return NotImplemented

    columns = [found.boxes, found.scores[..., None], found.labels[..., None]]
    if rows.shape[-1] > 4 + nc:
        columns.append(rows[torch.arange(len(rows), device=rows.device)[:, None], found.anchor_index, 4 + nc :])
    detections, counts = torch.cat(columns, -1), found.counts.tolist()
    output = [own[:count] for own, count in zip(detections, counts, strict=True)]
    if not return_idxs:
        return output
    nothing = torch.zeros(0, 1, device=rows.device)
    return output, [own[:count] if count else nothing for own, count in zip(found.anchor_index, counts, strict=True)]


def _reaches_past(max_nms: int, scores: Tensor, kept: Tensor) -> bool:
    """Ultralytics suppresses only its `max_nms` best candidates. Tell whether a detection may lie beyond them."""
    lowest = pad(kept.where(kept > 0, torch.inf), (0, 1), value=torch.inf).amin(1).to(scores.dtype)
    counts = [torch.count_nonzero(own >= least) for own, least in zip(scores, lowest, strict=True)]
    return bool(counts and torch.stack(counts).max() > max_nms)


def _generate_ddp_file(trainer: Any, stock: Callable[[Any], str]) -> str:
    """Its workers are new interpreters that never see the user's script."""
    # Before it unpickles the trainer, whose module may change what is to be recognised.
    script, start = Path(stock(trainer)), "    from ultralytics.utils import DEFAULT_CFG_DICT\n"
    patching = '    import fastdet\n\n    fastdet.patch("ultralytics")\n'
    script.write_text(script.read_text(encoding="utf-8").replace(start, patching + start), encoding="utf-8")
    return str(script)
