"""The fair baseline: SimOTA as a careful PyTorch user would write it for torch.compile.

It takes the whole batch, never waits for the host, and builds no G x A x C tensor.
"""

import torch


def assign(pred_boxes, pred_cls, pred_obj, anchors, gt_boxes, gt_labels, center_only, topk=10):
    x, y, stride = anchors.unbind(-1)
    x1, y1, x2, y2 = gt_boxes[:, :, None].unbind(-1)  # [B, G, 1]
    real, reach = gt_labels[..., None] >= 0, stride * (1.5 if center_only else 2.5)
    in_center = real & ((x - (x1 + x2) / 2).abs() < reach) & ((y - (y1 + y2) / 2).abs() < reach)
    in_box = in_center if center_only else real & (x > x1) & (x < x2) & (y > y1) & (y < y2)
    allowed = real & (in_box | in_center).any(1, keepdim=True)

    px1, py1, px2, py2 = pred_boxes[:, None].unbind(-1)  # [B, 1, A]
    inter = (x2.minimum(px2) - x1.maximum(px1)).relu() * (y2.minimum(py2) - y1.maximum(py1)).relu()
    iou = (inter / ((x2 - x1) * (y2 - y1) + (px2 - px1) * (py2 - py1) - inter)).where(allowed, 0)

    def log(p):
        return p.log().clamp(min=-100)

    objectness = pred_obj.sigmoid()
    miss_sum = -log(1 - (pred_cls.sigmoid() * objectness[..., None]).sqrt()).sum(-1)  # [B, A]
    label_logit = pred_cls.mT.gather(1, gt_labels.clamp(min=0)[..., None].expand_as(iou))
    p = (label_logit.sigmoid() * objectness[:, None]).sqrt()
    cost = miss_sum[:, None] + log(1 - p) - log(p) - 3 * (iou + 1e-8).log() + 1e5 * ~(in_box & in_center)
    cost = cost.where(allowed, torch.inf)

    k = iou.topk(topk).values.sum(-1, keepdim=True).long().clamp(min=1)
    costs, chosen = cost.topk(topk, largest=False)
    takes = (torch.arange(topk, device=k.device) < k) & costs.isfinite()  # [B, G, topk]
    boxes = torch.arange(gt_boxes.shape[1], device=k.device)[:, None]
    zeros = torch.zeros_like(pred_obj, dtype=torch.int64)
    takers = zeros.scatter_add(1, chosen.flatten(1), takes.flatten(1).long())
    sole_taker = zeros.scatter_add(1, chosen.flatten(1), (takes * boxes).flatten(1))
    return torch.where(takers > 1, cost.argmin(1), sole_taker).where(takers > 0, -1)
