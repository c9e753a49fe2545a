"""Scenes that defeat SimOTA's shortcuts, each made from an ordinary one of the same size."""

import torch


def tiny_boxes_under_huge_predictions(scene):
    """Every box overlaps every prediction, and most must borrow."""
    low, size = scene.gt_boxes[..., :2], scene.anchors[:, :2].max()
    jitter = torch.rand(scene.pred_boxes.shape, generator=torch.Generator().manual_seed(0)) * 8
    pred_boxes = torch.tensor([-8, -8, size, size]) + jitter
    return scene._replace(pred_boxes=pred_boxes, gt_boxes=torch.cat([low, low + 3], dim=-1))


def everything_ties(scene):
    """As above, but no cost rules out another."""
    scene = tiny_boxes_under_huge_predictions(scene)
    return scene._replace(
        pred_boxes=scene.pred_boxes[:1, :1].expand_as(scene.pred_boxes).contiguous(),
        pred_cls=torch.full_like(scene.pred_cls, -4),
        pred_obj=torch.full_like(scene.pred_obj, -4),
    )


def iou_rises_with_the_index(scene):
    """Each anchor displaces one of the highest IoUs so far, for every box."""
    size = scene.anchors[:, :2].max()
    jitter = torch.rand(scene.gt_boxes.shape, generator=torch.Generator().manual_seed(0)) * size / 50
    pred_boxes = torch.zeros_like(scene.pred_boxes)
    pred_boxes[..., 2], pred_boxes[..., 3] = torch.linspace(0.05, 0.95, len(scene.anchors)) * size, size
    return scene._replace(pred_boxes=pred_boxes, gt_boxes=torch.tensor([0, 0, size, size]) + jitter)


def logits_near_zero(scene):
    """The sum over classes dwarfs the rest of the cost."""
    generator = torch.Generator().manual_seed(0)
    pred_cls, pred_obj = (torch.randn(scores.shape, generator=generator) * 0.1 for scores in scene[1:3])
    return scene._replace(pred_cls=pred_cls, pred_obj=pred_obj)


def one_crowded_image(scene):
    labels = scene.gt_labels.clone()
    labels[1:, 2:] = -1
    return scene._replace(gt_labels=labels)


def shuffled_anchors(scene):
    """Every tile spans the image."""
    order = torch.randperm(len(scene.anchors), generator=torch.Generator().manual_seed(0))
    predictions = {name: getattr(scene, name)[:, order] for name in ("pred_boxes", "pred_cls", "pred_obj")}
    return scene._replace(anchors=scene.anchors[order], **predictions)


ALL = [
    tiny_boxes_under_huge_predictions,
    everything_ties,
    iou_rises_with_the_index,
    logits_near_zero,
    one_crowded_image,
    shuffled_anchors,
]
