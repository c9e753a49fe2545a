"""fastdet.postprocess in standard ONNX operators."""

from typing import Any

from onnx import TensorProto
from onnxscript import opset18

op: Any = opset18
OPSET = 18


def translate_postprocess(
    pred_boxes: Any,
    pred_cls: Any,
    pred_obj: Any,
    from_logits: bool,
    score_threshold: float,
    iou_threshold: float,
    max_detections: int,
    class_agnostic: bool,
    multi_label: bool,
    classes: Any,
    box_format: str,
) -> tuple[Any, ...]:
    if classes is not None or (multi_label and class_agnostic):
        raise NotImplementedError("postprocess exports without classes, and with multi_label only within each class")
    _, anchors, class_count = pred_cls.shape
    boxes, per_anchor = _corners(pred_boxes, box_format), class_count if multi_label else 1
    labels = None if multi_label else op.ArgMax(pred_cls, axis=2, keepdims=1)
    scores = _probability(pred_cls if multi_label else op.ReduceMax(pred_cls, [2]), from_logits)  # [B, A, per_anchor]
    if pred_obj is not None:
        scores = op.Mul(scores, _probability(op.Reshape(pred_obj, [-1, anchors, 1]), from_logits))
    is_finite = op.Equal(op.ReduceSum(op.Sub(boxes, boxes), [2]), 0.0)
    # -1 marks what is out: NonMaxSuppression's own threshold is strict.
    scores = op.Where(op.And(op.GreaterOrEqual(scores, float(score_threshold)), is_finite), scores, -1.0)

    if iou_threshold < 1:
        # Each class has a row of its own. Shifting its boxes instead would round their IoUs.
        by_class = op.Transpose(scores, perm=[0, 2, 1])
        if not (class_agnostic or multi_label):
            rows = op.Reshape(op.Constant(value_ints=list(range(class_count))), [1, -1, 1])
            by_class = op.Where(op.Equal(op.Transpose(labels, perm=[0, 2, 1]), rows), by_class, -1.0)
        selected = op.NonMaxSuppression(boxes, by_class, [max_detections], [float(iou_threshold)], [-0.5])
        places = op.Mul(op.Gather(selected, [0, 2, 1], axis=1), [1, 1, int(multi_label)])  # image, anchor, column
        nothing = op.Expand(op.Constant(value_float=-1.0), op.Shape(scores))
        scores = op.ScatterND(nothing, places, op.GatherND(scores, places))

    count = anchors * per_anchor
    padded = op.Pad(op.Reshape(scores, [-1, count]), [0, 0, 0, max(max_detections - count, 0)], -1.0)
    best, place = op.TopK(padded, [max_detections], axis=1)
    is_real, anchor = op.GreaterOrEqual(best, 0.0), op.Div(place, per_anchor)
    index = op.Unsqueeze(op.Where(is_real, anchor, 0), [2])
    label = op.Mod(place, per_anchor) if multi_label else op.Squeeze(op.GatherND(labels, index, batch_dims=1), [2])
    return (
        op.Where(op.Unsqueeze(is_real, [2]), op.GatherND(boxes, index, batch_dims=1), 0.0),
        op.Where(is_real, best, 0.0),
        op.Where(is_real, label, -1),
        op.Where(is_real, anchor, -1),
        op.ReduceSum(op.Cast(is_real, to=TensorProto.INT64), [1], keepdims=0),
    )


def _probability(scores: Any, from_logits: bool) -> Any:
    return op.Sigmoid(scores) if from_logits else op.Clip(scores, 0.0, 1.0)


def _corners(boxes: Any, box_format: str) -> Any:
    if box_format == "xyxy":
        return boxes
    point, size = op.Slice(boxes, [0], [2], [2]), op.Slice(boxes, [2], [4], [2])
    if box_format == "xywh":
        return op.Concat(point, op.Add(point, size), axis=2)
    half = op.Mul(size, 0.5)
    return op.Concat(op.Sub(point, half), op.Add(point, half), axis=2)
