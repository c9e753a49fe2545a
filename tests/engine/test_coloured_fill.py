"""Weights that are padded with a colour, as MMDetection's are with their mean."""

import dataclasses

import cv2
import numpy as np
import pytest
import torch

from fastdet import engine, models

PREPROCESSING = models.Preprocessing((40, 70), (104, 116, 124))


@pytest.fixture
def detector():
    detector = models.build("yolox-nano", 2).eval()
    detector.description = dataclasses.replace(detector.description, preprocessing=PREPROCESSING)
    return detector


def test_it_covers_the_canvas_and_the_margin_up_to_the_stride(detector, monkeypatch):
    predictor, padded, seen = engine.Predictor(detector), models.Detector.padded, []
    monkeypatch.setattr(models.Detector, "padded", lambda *call: seen.append(padded(*call)) or seen[-1])
    predictor(np.zeros((40, 30, 3), np.uint8))
    expected = np.full((64, 96, 3), PREPROCESSING.fill)
    expected[:40, :30] = 0
    np.testing.assert_array_equal(seen[-1][0].permute(1, 2, 0), expected)


def test_training_goes_on_with_its_grey(detector, data, tmp_path, fetched):
    engine.save(detector, tmp_path / "a.safetensors")
    run = engine.train(data, weights=tmp_path / "a.safetensors", out=tmp_path / "run", epochs=1, device="cpu")
    assert engine.load(run.last).description.preprocessing.fill == 115


def test_an_upright_image_gets_a_turned_canvas_where_the_weights_say_so(tmp_path):
    detector = models.build("yolox-nano", 2)
    for name, shape in {"a": (30, 50), "b": (50, 30), "c": (30, 50)}.items():
        cv2.imwrite(str(tmp_path / f"{name}.png"), np.random.default_rng(0).integers(0, 255, (*shape, 3), np.uint8))

    def boxes(turns, **options):
        preprocessing = models.Preprocessing((64, 96), turns=turns)
        detector.description = dataclasses.replace(detector.description, preprocessing=preprocessing)
        return [found.boxes for found in engine.Predictor(detector, score=0.0, **options).stream(tmp_path)]

    wide, upright = boxes(False), boxes(True, size=(96, 64))
    assert wide[1].shape != upright[1].shape or not torch.allclose(wide[1], upright[1], atol=1)
    torch.testing.assert_close(boxes(True), [wide[0], upright[1], wide[2]], atol=1e-3, rtol=0)
