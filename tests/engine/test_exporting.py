import dataclasses

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import fastdet
from fastdet import engine, models, scenes
from fastdet.engine import exporting
from fastdet.engine.onnx_postprocess import OPSET, translate_postprocess
from tests.inputs import from_corners, sprinkle

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def rows_of(prediction):
    return prediction.boxes, prediction.scores, prediction.labels


@pytest.mark.parametrize("raw", [False, True])
def test_an_export_detects_and_scores_as_pytorch_does(tmp_path, nano, photos, real_data, raw):
    path = engine.export(nano, out=tmp_path / "nano.onnx", raw=raw)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    assert b"site-packages" not in path.read_bytes()
    assert engine.evaluate(real_data("coco_photos"), path).metrics["AP"] == pytest.approx(0.292, abs=0.002)

    cv2.imwrite(str(blank := tmp_path / "blank.png"), np.zeros((50, 60), np.uint8))
    for options in {"batch": 3}, {"batch": 1, "classes": ["person", "bowl"], "max_detections": 2, "score": 0.1}:
        found, expected = (
            engine.predict([photos[0], blank, *photos[20:23]], weights, **options) for weights in (path, nano)
        )
        torch.testing.assert_close(list(map(rows_of, found)), list(map(rows_of, expected)), rtol=1e-4, atol=1e-2)
        assert len(found[1].boxes) == 0 < sum(len(own.boxes) for own in found)

    with pytest.raises(ValueError, match="exported for"):
        engine.Predictor(path, size=640)
    for options in [] if raw else [{"nms": 0.5}, {"score": 0.001}, {"agnostic": True}, {"max_detections": 301}]:
        with pytest.raises(ValueError, match="its NMS built in"):
            engine.Predictor(path, **options)


def test_yolov1_at_an_odd_size_and_a_wrong_export_is_not_kept(tmp_path, photos):
    detector = models.build("yolov1-r18", class_names=["a", "b"], depthwise=True)
    torch.nn.init.normal_(detector.head.levels[0].cls.weight, 0, 30)
    path = engine.export(detector, out=tmp_path / "v1.onnx", size=(70, 100), agnostic=True, score=0.0)
    (found,), (expected,) = (
        engine.predict(photos[0], path, score=0),
        engine.predict(photos[0], detector, score=0, size=(70, 100), agnostic=True),
    )
    torch.testing.assert_close(rows_of(found), rows_of(expected), rtol=1e-3, atol=1e-2)
    assert found.names == expected.names != []

    detector.description = dataclasses.replace(detector.description, preprocessing=models.Preprocessing((70, 100)))
    detector.head.levels[0].reg.bias.data += 0.05
    options = engine.Predictor(path, score=detector.description.score_threshold).options
    with pytest.raises(RuntimeError, match="differ from PyTorch's"):
        exporting._check(models.for_inference(detector), path, options)


@pytest.mark.parametrize(
    "options",
    [
        {"box_format": "xyxy", "max_detections": 40, "score_threshold": 0.002, "multi_label": True},
        {"box_format": "xyxy", "max_detections": 900, "multi_label": True, "iou_threshold": 1.0},
        {"box_format": "xywh", "max_detections": 7, "score_threshold": 0.0},
        {"box_format": "cxcywh", "max_detections": 300, "class_agnostic": True, "score_threshold": 0.002},
    ],
)
def test_postprocess_in_standard_operators(options):
    class Postprocess(torch.nn.Module):
        def forward(self, boxes, scores):
            return tuple(fastdet.postprocess(boxes, scores, from_logits=False, **{"iou_threshold": 0.4} | options))

    def inputs(images):
        scene = scenes.generate(images=images, size=96, classes=3, boxes=5, seed=images)
        scores = (scene.pred_cls.sigmoid() * 500).round() / 500  # for ties, and scores at the threshold
        scores[-1] = 0
        return sprinkle(from_corners(scene.pred_boxes - 50, options["box_format"]), [torch.nan], 0.02), scores

    table = {torch.ops.fastdet.postprocess.default: translate_postprocess}
    program = torch.onnx.export(
        Postprocess().eval(),
        inputs(2),
        dynamic_shapes=[{0: "batch"}] * 2,
        opset_version=OPSET,
        custom_translation_table=table,
        verbose=False,
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for boxes, scores in map(inputs, (1, 4)):
        found = session.run(None, {"boxes": boxes.numpy(), "scores": scores.numpy()})
        torch.testing.assert_close(tuple(map(torch.from_numpy, found)), Postprocess()(boxes, scores), rtol=0, atol=0)


def test_converting_keeps_the_weights_and_takes_new_settings(tmp_path, nano):
    names = [f"class {number}" for number in range(80)]
    detector = engine.load(engine.export(nano, out=tmp_path / "a.safetensors", size=320, names=names))
    torch.testing.assert_close(detector.state_dict(), nano.state_dict(), rtol=0, atol=0)
    assert (detector.description.preprocessing.size, list(detector.description.class_names)) == ((320, 320), names)
    assert nano.description.preprocessing.size == (416, 416)
    with pytest.raises(FileExistsError, match="--overwrite"):
        engine.export(nano, out=tmp_path / "a.safetensors")


def test_scores_near_zero_do_not_fail_the_check(tmp_path, nano):
    assert engine.export(nano, out=tmp_path / "a.onnx", size=96, score=0.0).exists()
