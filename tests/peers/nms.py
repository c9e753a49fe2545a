"""The peers' suppression, each as `prepare(...) -> run`; conversions stay outside `run`."""

import functools

import torch

from tests.inputs import from_corners
from tests.peers.frameworks import peer


def torchvision(require, boxes, scores, threshold):
    return functools.partial(peer(require, "torchvision.ops").nms, boxes, scores, threshold)


def opencv(require, boxes, scores, threshold):
    rects = from_corners(boxes.double(), "xywh").numpy()
    return functools.partial(peer(require, "cv2").dnn.NMSBoxes, rects, scores.numpy(), 0, threshold)


def powerboxes(require, boxes, scores, threshold, function="nms"):
    return functools.partial(
        getattr(peer(require, "powerboxes"), function), boxes.numpy(), scores.double().numpy(), threshold, 0
    )


def lsnms(require, boxes, scores, threshold):
    boxes = boxes.double() - boxes.min()  # it refuses negative coordinates
    return functools.partial(peer(require, "lsnms").nms, boxes.numpy(), scores.double().numpy(), threshold)


NMS = {
    "torchvision": torchvision,
    "OpenCV": opencv,
    "powerboxes": powerboxes,
    "powerboxes R-tree": functools.partial(powerboxes, function="rtree_nms"),
    "lsnms": lsnms,
}


def opencv_soft(require, boxes, scores, method):
    """With fastdet's defaults. It takes only whole pixels."""
    dnn = peer(require, "cv2").dnn
    code = getattr(dnn, f"SOFT_NMSMETHOD_SOFTNMS_{method.upper()}")
    rects = from_corners(boxes, "xywh").int().numpy()
    return functools.partial(dnn.softNMSBoxes, rects, scores.numpy(), 1e-3, 0.3, 0, 0.5, code)


def yolox_outputs(scene):
    """[B, A, 5 + C], as its head gives them in eval mode: cxcywh, and probabilities."""
    scores = torch.cat([scene.pred_obj[..., None], scene.pred_cls], -1).float().sigmoid()
    return torch.cat([from_corners(scene.pred_boxes, "cxcywh"), scores], -1)


def ultralytics_outputs(scene):
    """[B, 4 + C, A]: cxcywh, and final scores."""
    outputs = yolox_outputs(scene)
    return torch.cat([outputs[..., :4], outputs[..., 4:5] * outputs[..., 5:]], -1).mT.contiguous()


def _restoring(function, outputs, boxes):
    """Both turn their input's boxes into corners in place."""
    original = boxes.clone()

    def run():
        boxes.copy_(original)
        return function(outputs)

    return run


def yolox(require, scene, score_threshold):
    """It has no cap. Rows are box, objectness, class score, label."""
    outputs, utils = yolox_outputs(scene), peer(require, "yolox.utils")
    return _restoring(lambda x: utils.postprocess(x, x.shape[-1] - 5, score_threshold, 0.65), outputs, outputs[..., :4])


def ultralytics(require, scene, score_threshold, agnostic=False):
    """Rows are box, score, label."""
    peer(require, "torchvision")  # without which it takes a slower path
    outputs, suppress = ultralytics_outputs(scene), peer(require, "ultralytics.utils.nms").non_max_suppression
    return _restoring(
        lambda x: suppress(x, score_threshold, 0.65, agnostic=agnostic, max_time_img=60), outputs, outputs[:, :4]
    )
