"""Bad input gets an error that names it, from the ops and from their references."""

import inspect
import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdet
from tests import calls

Z = torch.zeros  # the examples have 2 images, 189 anchors, 3 classes and 5 boxes

BAD_ARGUMENTS = {
    "simota_assign": [
        ({"anchors": Z(100, 3)}, "pred_boxes has 189 anchors but anchors has 100; build anchor_grid"),
        ({"anchors": Z(189, 2)}, "anchors has shape [189, 2] but must be [A, 3]"),
        ({"pred_boxes": Z(2, 189, 5)}, "pred_boxes has shape [2, 189, 5] but must be [B, A, 4]"),
        ({"pred_cls": Z(2, 3, 189)}, "the classes come last"),
        ({"pred_obj": Z(2, 189, 2)}, "pred_obj has shape [2, 189, 2] but must be [2, 189]"),
        ({"gt_boxes": Z(3, 5, 4)}, "gt_boxes has shape [3, 5, 4] but must be [2, 5, 4]"),
        ({"gt_boxes": Z(5, 4)}, "the same images as pred_boxes"),
        ({"gt_labels": Z(2, 4)}, "one label for each of gt_boxes"),
        ({"gt_labels": Z(2, 5).bool()}, "gt_labels has dtype torch.bool"),
        ({"gt_centers": Z(2, 5, 4)}, "gt_centers has shape [2, 5, 4] but must be [2, 5, 2]"),
        ({"anchors": Z(189, 3, device="meta")}, "anchors is on meta but pred_boxes is on cpu"),
        ({"gt_boxes": [Z(5, 4)] * 2}, "gt_boxes is a list but gt_labels is a Tensor"),
        ({"gt_boxes": [Z(5, 4)], "gt_labels": [Z(5)]}, "gt_boxes lists 1 images"),
        ({"gt_boxes": [Z(5, 4), Z(2, 4)], "gt_labels": [Z(2), Z(5)]}, "gt_labels[0] has shape [2] but must be [5]"),
        ({"gt_boxes": [Z(1, 4), [[0, 0, 1, 1]]], "gt_labels": [Z(1)] * 2}, "gt_boxes[1] is a list"),
        ({"candidates": "box"}, "candidates is 'box'; use one of 'box_or_center', 'center'"),
        ({"box_format": "yxyx"}, "box_format is 'yxyx'"),
        ({"topk": 0}, "topk is 0"),
        ({"center_radius": 0.0}, "center_radius is 0.0"),
        ({"center_radius": math.nan}, "center_radius is nan"),
        ({"iou_weight": -1.0}, "iou_weight is -1.0"),
        ({"cls_weight": math.inf}, "cls_weight is inf"),
        ({"pred_cls": Z(1).expand(2, 189, 2**31)}, "the limit is 1073741824"),
    ],
    "task_aligned_assign": [
        ({"anchors": Z(100, 3)}, "pred_boxes has 189 anchors but anchors has 100"),
        ({"final_topk": 0}, "final_topk is 0"),
        ({"alpha": -1.0}, "alpha is -1.0"),
        ({"beta": math.nan}, "beta is nan"),
        ({"min_size": math.inf}, "min_size is inf"),
    ],
    "dynamic_soft_label_assign": [
        ({"gt_centers": Z(2, 4, 2)}, "one point for each of gt_boxes"),
        ({"center_radius": 0.0}, "center_radius is 0.0"),
        ({"iou_weight": -1.0}, "iou_weight is -1.0"),
    ],
    "atss_assign": [
        ({"anchor_boxes": Z(2, 189, 4)}, "must be [A, 4], for all the images"),
        ({"level_sizes": [100, 88]}, "level_sizes is [100, 88] but must count anchor_boxes' 189"),
        ({"level_sizes": [190, -1]}, "level_sizes is [190, -1]"),
        ({"level_sizes": [9] * 21}, "level_sizes lists 21 levels"),
        ({"valid": Z(189).bool()}, "valid has shape [189] but must be [2, 189]"),
    ],
    "max_iou_assign": [
        ({"anchor_boxes": Z(189, 3)}, "anchor_boxes has shape [189, 3]"),
        ({"anchor_boxes": Z(3, 189, 4)}, "the same images as anchor_boxes"),
        ({"gt_boxes": [Z(5, 4)] * 2, "gt_labels": [Z(5)]}, "gt_labels lists 1 images but gt_boxes lists 2"),
        ({"valid": Z(2, 189)}, "valid is torch.float32 on cpu but must be torch.bool"),
        ({"positive_iou": 50.0}, "positive_iou is 50.0"),
        ({"negative_iou": (0.5, 0.1)}, "a range (low, high)"),
        ({"low_quality_iou": math.nan}, "low_quality_iou is nan"),
        ({"all_ties": None}, "all_ties is None"),
    ],
    "box_iou": [
        ({"boxes1": Z(4)}, "boxes1 has shape [4] but must be [..., N, 4]"),
        ({"boxes2": Z(7, 5)}, "boxes2 has shape [7, 5]"),
        ({"boxes2": Z(3, 7, 4)}, "their batch dimensions must be equal or 1"),
        ({"boxes2": Z(7, 4, dtype=torch.complex64)}, "boxes2 has dtype torch.complex64"),
        ({"boxes2": Z(7, 4, device="meta")}, "move them to one device"),
        ({"aligned": True}, "boxes1 has 5 boxes but boxes2 has 189"),
        ({"kind": "siou"}, "kind is 'siou'"),
    ],
    "candidate_masks": [
        ({"gt_boxes": Z(2, 5, 5)}, "gt_boxes has shape [2, 5, 5]"),
        ({"anchors": Z(1, 189, 3)}, "anchors has shape [1, 189, 3]"),
        ({"center_radius": -1.0}, "center_radius is -1.0"),
    ],
    "nms": [
        ({"boxes": Z(2, 189, 4)}, "boxes has shape [2, 189, 4] but must be [N, 4]"),
        ({"scores": Z(189, 1)}, "scores has shape [189, 1] but must be [189]"),
        ({"iou_threshold": 45.0}, "iou_threshold is 45.0 but must be from 0 to 1"),
        ({"iou_threshold": math.nan}, "iou_threshold is nan"),
        ({"kind": "giou"}, "kind is 'giou'; use one of 'iou', 'diou'"),
    ],
    "batched_nms": [({"idxs": Z(5).long()}, "idxs has shape [5] but must be [189]"), ({"idxs": None}, "idxs is None")],
    "soft_nms": [
        ({"method": "hard"}, "method is 'hard'"),
        ({"sigma": 0.0}, "sigma is 0.0"),
        ({"min_score": -1.0}, "min_score is -1.0"),
        ({"scores": Z(7)}, "one score for each box"),
    ],
    "postprocess": [
        ({"pred_boxes": Z(2, 4, 189)}, "for channel-first boxes pass .mT"),
        ({"pred_cls": Z(2, 3, 189)}, "for channel-first outputs pass .mT"),
        ({"score_threshold": 25.0}, "score_threshold is 25.0"),
        ({"max_detections": -1}, "max_detections is -1"),
        ({"classes": Z(3).bool()}, "classes holds False; list the integer labels"),
        ({"classes": ["dog"]}, "classes holds 'dog'"),
        ({"classes": [0, 3]}, "classes holds 3 but pred_cls has 3 classes"),
        ({"classes": [30000], "pred_cls": Z(1).expand(2, 189, 30001)}, "the limit is 24575"),
        ({"pred_cls": Z(1).expand(2, 189, 2**23)}, "class scores in an image"),
    ],
    "dynamic_k_match": [
        ({"cost": Z(5)}, "cost has shape [5]"),
        ({"iou": Z(2, 189, 5)}, "iou has shape [2, 189, 5] but must be [2, 5, 189]"),
        ({"preferred": Z(2, 5, 189)}, "must be torch.bool"),
        ({"preferred": Z(5, 189).bool()}, "preferred has shape [5, 189]"),
        ({"topk": -3}, "topk is -3"),
    ],
}


@pytest.mark.parametrize("module", [fastdet, fastdet.reference], ids=["op", "reference"])
@pytest.mark.parametrize(
    ("name", "change", "message"), [(name, *case) for name, cases in BAD_ARGUMENTS.items() for case in cases]
)
def test_the_error_names_the_cause(module, name, change, message):
    op = getattr(module, name)
    call = calls.example(name)
    arguments = inspect.signature(op).bind_partial(*call.tensors, **call.options_for(call.tensors)).arguments
    with pytest.raises(ValueError, match=re.escape(message)):
        op(**arguments | change)


@pytest.mark.parametrize("name", calls.NAMES)
@given(data=st.data())
def test_any_shape_is_refused_or_handled_as_the_reference_does(backend, name, data):
    # Under AddressSanitizer this also shows that no accepted shape is read out of bounds.
    call = calls.example(name, size=16)
    tensors = list(call.tensors)
    victim = data.draw(st.integers(0, len(tensors) - 1))
    shape = list(tensors[victim].shape)
    axis, size = data.draw(st.integers(0, len(shape))), data.draw(st.integers(0, 6))
    shape[axis : axis + data.draw(st.integers(0, 1))] = data.draw(st.sampled_from([[size], []]))
    tensors[victim] = tensors[victim].new_ones(shape)
    if name.endswith("_assign"):
        tensors[-1] = torch.zeros_like(tensors[-1]) - int(tensors[1].numel() == 0)  # valid for any class count
    try:
        expected = call.run(*tensors, module=fastdet.reference)
    except ValueError as error:
        with pytest.raises(ValueError, match=re.escape(str(error))):
            backend(call.run, *tensors)
    else:
        torch.testing.assert_close(backend(call.run, *tensors), expected)


def test_the_registered_ops_check_too():
    with pytest.raises(ValueError, match="upstream has shape"):
        torch.ops.fastdet.box_iou_backward(Z(2, 2), Z(3, 4), Z(5, 4), "iou", False, "xyxy", True)


@pytest.mark.parametrize("module", [fastdet, fastdet.reference], ids=["op", "reference"])
@pytest.mark.parametrize("name", ["simota_assign", "task_aligned_assign", "postprocess"])
def test_from_logits_is_never_guessed(module, name):
    with pytest.raises(ValueError, match="from_logits is None"):
        getattr(module, name)(*calls.example(name).tensors, from_logits=None)


@pytest.mark.parametrize("first_row", [0, 1])
def test_freed_storage_is_refused(first_row):
    boxes = Z(3, 4)[first_row:]
    boxes.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage has been freed"):
        fastdet.box_iou(boxes, Z(2, 4))
