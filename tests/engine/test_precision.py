"""Predicting in half precision."""

import copy

import pytest
import torch

import fastdet
from fastdet import cli, engine, models
from fastdet.engine.runners import predict_in_half

each_half = pytest.mark.parametrize("precision", ["bfloat16", "float16"])


def assert_finds_the_same(found, expected, *, sure=0.4):
    """Each confident detection is there again, with nearly its box and score."""
    compared = 0
    for own, theirs in zip(found, expected, strict=True):
        assert own.boxes.dtype == own.scores.dtype == torch.float32
        for box, score, label in zip(theirs.boxes, theirs.scores, theirs.labels, strict=True):
            if score >= sure:
                is_alike = (fastdet.box_iou(box[None], own.boxes)[0] > 0.85) & ((own.scores - score).abs() < 0.1)
                assert (is_alike & (own.labels == label)).any()
                compared += 1
    assert compared >= 5


@each_half
def test_nano_finds_the_same(nano, photos, precision):
    found, expected = (engine.predict(photos[:3], nano, precision=own) for own in (precision, "float32"))
    assert_finds_the_same(found, expected)
    assert not torch.equal(found[0].scores, expected[0].scores)
    boxes = nano.predict(torch.zeros(1, 3, 32, 32)).boxes  # the caller's model is as it was
    assert boxes.dtype == next(nano.parameters()).dtype == torch.float32


@pytest.mark.parametrize("name", ["fcos", "vfnet", "grid-rcnn", "htc"])
def test_other_models_give_nearly_their_float32_outputs(monkeypatch, name):
    monkeypatch.setattr("fastdet.models.rcnn.PREDICTED_PROPOSALS", 8)
    detector, images = models.build(name, 3, backbone="resnet18"), torch.randint(256, (1, 3, 64, 64))
    half = models.for_inference(detector, dtype=torch.bfloat16)
    with torch.no_grad():
        expected = detector.eval()(images)
        found = predict_in_half(half, torch.bfloat16, images, score_threshold=0, max_detections=2)
        with torch.autocast("cpu", torch.bfloat16):
            outputs = half(images)
    for own, theirs in zip(outputs, expected, strict=True):
        assert (own - theirs).norm() < 0.05 * theirs.norm()
    assert found.counts.tolist() == [2]
    assert found.boxes.dtype == found.scores.dtype == torch.float32
    assert found.boxes.isfinite().all()


def test_an_overflow_is_an_error_and_not_an_empty_image(nano, photos):
    huge = copy.deepcopy(nano)
    with torch.no_grad():
        huge.backbone.stages[0][0].norm.weight *= 1e5
    with pytest.raises(FloatingPointError, match="set precision to bfloat16 or float32"):
        engine.predict(photos[0], huge, precision="float16", size=64)


def test_a_precision_that_cannot_be_had_is_refused(tmp_path, nano, photos, capsys):
    with pytest.raises(ValueError, match=r"precision.*float16"):
        engine.Predictor(nano, precision="half")
    arguments = ["predict", str(photos[0]), "--weights", "m.onnx", "--precision", "float16", "--out", str(tmp_path)]
    assert cli.main(arguments) == 1
    assert "an ONNX file runs in float32" in capsys.readouterr().err
