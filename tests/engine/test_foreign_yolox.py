"""YOLOXes that were trained with another activation, or on normalised RGB."""

import json

import cv2
import numpy as np
import pytest
import torch
import yaml
from torch import nn

from fastdet import cli, engine, models
from fastdet.data.images import letterbox
from fastdet.models import forensics
from fastdet.models.catalogue import CATALOGUE
from tests.models.test_models import settled
from tests.peers.frameworks import using
from tests.stored import inputs

SIZE = 96, 128
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SHORT_RUN = {"epochs": 1, "batch": 2, "size": 64, "device": "cpu", "precision": "float32"}


@pytest.fixture(autouse=True)
def _without_plots(monkeypatch):
    monkeypatch.setattr("fastdet.engine.plots.plot_history", lambda _, path: path.touch())  # it is slow


@pytest.fixture(scope="module")
def canvases(photos):
    made = np.empty((8, *SIZE, 3), np.uint8)
    for path, canvas in zip(photos[:8], made, strict=True):
        letterbox(cv2.imread(str(path)), canvas, 114)
    return made


def as_batch(canvases):
    return torch.from_numpy(canvases).permute(0, 3, 1, 2).float()


def with_statistics_of(model, run, images):
    """As training on these images would leave its batch norms."""
    for module in model.train().modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps, module.momentum = 1e-3, 1.0
    with torch.no_grad():
        run(images)
    return model.eval()


def their_nano(nano_weights, images, path, **activation):
    """Write a checkpoint with the `yolox` that is imported, and give its outputs for the images."""
    from yolox.models import YOLOPAFPN, YOLOX, YOLOXHead

    model = YOLOX(
        YOLOPAFPN(0.33, 0.25, depthwise=True, **activation), YOLOXHead(80, 0.25, depthwise=True, **activation)
    )
    model.load_state_dict(torch.load(nano_weights)["model"])
    model.head.decode_in_inference = False

    def run(images):
        model.head.training = False  # it would want labels; its batch norms still learn
        return model.head(model.backbone(images))

    with_statistics_of(model, run, images)
    torch.save({"model": model.state_dict()}, path)
    with torch.no_grad():
        return model(images)


def assert_gives(detector, images, expected):
    for model in detector, models.for_inference(detector):
        with torch.no_grad():
            reg, cls, obj = model(images)
        torch.testing.assert_close(torch.cat([reg, obj.sigmoid(), cls.sigmoid()], -1), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("activation", ["relu", "lrelu"])
def test_another_activation_is_refused_until_it_is_named(require, tmp_path, nano_weights, canvases, activation, caplog):
    with using(require, "yolox-0.3.0"):
        expected = their_nano(nano_weights, as_batch(canvases), path := tmp_path / "a.pth", act=activation)
    with pytest.raises(ValueError, match=f"cannot load .*not silu.*--activation {activation}"):
        engine.Predictor(path)
    assert_gives(engine.load(path, activation=activation), as_batch(canvases), expected)
    engine.export(path, out=tmp_path / "a.safetensors", activation=activation)
    assert_gives(engine.load(tmp_path / "a.safetensors"), as_batch(canvases), expected)
    assert not caplog.text
    with pytest.raises(ValueError, match=f"activation is silu, but the weights say {activation}"):
        engine.Predictor(tmp_path / "a.safetensors", activation="silu")
    assert engine.load(path, activation="silu").description.options == {"activation": "silu"}
    assert f"fit {activation} far better" in caplog.text


def normalised_by(peer, photos):
    from yolox.data.data_augment import ValTransform

    transform = ValTransform(*IMAGENET) if peer == "bytetrack" else ValTransform(legacy=True)
    return torch.stack([torch.from_numpy(transform(photo, None, SIZE)[0]) for photo in photos])


@pytest.mark.parametrize("peer", ["bytetrack", "yolox-0.3.0"])
def test_normalised_rgb_is_recognised_and_padded_alike(require, tmp_path, nano_weights, canvases, peer, caplog):
    short = canvases[:, :70].copy()
    with using(require, peer):
        expected = their_nano(nano_weights, normalised_by(peer, short), path := tmp_path / "a.pth.tar")
    assert_gives(detector := engine.load(path), as_batch(short), expected)
    assert "is given normalised RGB" in caplog.text
    caplog.clear()
    engine.save(detector, tmp_path / "a.safetensors")
    assert_gives(engine.load(tmp_path / "a.safetensors"), as_batch(short), expected)
    assert_gives(engine.load(path, normalised=True), as_batch(short), expected)
    assert not engine.load(path, normalised=False).backbone.normalised
    assert not caplog.text


@pytest.fixture
def unusual(require, tmp_path, nano_weights, canvases):
    with using(require, "yolox-0.3.0"):
        their_nano(nano_weights, normalised_by("yolox-0.3.0", canvases), path := tmp_path / "a.pth", act="relu")
    return path


def test_both_reach_every_command_and_a_resumed_run(tmp_path, unusual, data, photos, capsys):
    def run(command, *arguments):
        given = "--weights", unusual, "--activation", "relu", "--size", 64, "--out", tmp_path / command
        assert cli.main(list(map(str, (command, *arguments, *given)))) == 0

    run("predict", photos[0])
    run("assign", data, "--normalised", "true")
    run("train", data, "--epochs", 1, "--batch", 2, "--precision", "float32")
    run("train", data, "--resume", "--normalised", "true")
    trained = engine.load(tmp_path / "train/last.safetensors")
    assert trained.description.options == {"activation": "relu", "normalised": True}
    assert torch.equal(trained.backbone.std.flatten(), 255 * torch.tensor(IMAGENET[1]))
    capsys.readouterr()
    run("eval", data, "--names", "dog", "cat", *map(str, range(78)), "--json")
    assert "AP" in json.dumps(json.loads(capsys.readouterr().out))


def test_an_export_converts_the_pixels_itself(tmp_path, monkeypatch, canvases):
    pytest.importorskip("onnxruntime")
    monkeypatch.setitem(CATALOGUE, inputs.MODEL, inputs.NARROW)
    detector = models.build(inputs.MODEL, 2, activation="relu", normalised=True)
    settled(detector, detector)
    path = engine.export(detector, out=tmp_path / "a.onnx", size=SIZE, raw=True)
    found, expected = (
        engine.Predictor(weights, size=SIZE, score=0.0, max_detections=1, normalised=True)(canvases[0, :70])
        for weights in (path, detector)
    )
    torch.testing.assert_close((found.boxes, found.scores), (expected.boxes, expected.scores), rtol=1e-2, atol=0)


def assert_is_usual(detector):
    assert not forensics.better_activations(detector, "silu")
    assert not forensics.saw_normalised_pixels(detector)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_real_weights_pass_in_any_precision(tmp_path, nano_weights, dtype, caplog):
    state = torch.load(nano_weights)["model"]
    state = {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in state.items()}
    torch.save({"model": state}, tmp_path / "a.pth")
    assert (engine.load(tmp_path / "a.pth").description.options, caplog.text) == ({}, "")


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (0.1, 0), (0.02, 120), (-1, 255)])
def test_dark_or_flat_images_mislead_neither_test(nano_weights, canvases, gain, offset):
    for detector in engine.load(nano_weights), models.build("yolox-nano"):
        assert_is_usual(with_statistics_of(detector, detector, as_batch(canvases) * gain + offset))


def test_filters_that_only_blur_do_not_hide_normalised_pixels(canvases):
    detector = models.build("yolox-nano", normalised=True)
    detector.backbone.stages[0][0].conv.weight.data += 0.03  # as from-scratch training leaves some: far more variance
    assert forensics.saw_normalised_pixels(with_statistics_of(detector, detector, as_batch(canvases)))


def test_a_model_passes_from_its_first_step_on(canvases):
    detector = models.build("yolox-nano")
    for _ in range(4):
        assert_is_usual(detector)
        detector(as_batch(canvases[:2]))
    assert not forensics.better_activations(models.build("yolox-nano", activation="relu"), "relu")


def test_fine_tuned_and_averaged_weights_pass(tmp_path, nano_weights, data):
    run = engine.train(data, out=tmp_path / "run", weights=nano_weights, freeze=0, lr=0.01, **SHORT_RUN | {"epochs": 3})
    assert_is_usual(engine.load(run.last))


def test_the_options_are_checked(nano_weights):
    with pytest.raises(ValueError, match="activation is 'gelu'; use one of 'silu', 'relu', 'lrelu'"):
        engine.load(nano_weights, activation="gelu")
    with pytest.raises(ValueError, match="yolov1-r18 has no option activation"):
        engine.Predictor(models.build("yolov1-r18"), activation="relu")


def test_a_swapped_activation_is_not_lost_by_rebuilding(tmp_path, data):
    block = (detector := models.build("yolox-nano")).neck.reduce5
    block.activation = nn.SiLU()
    engine.save(detector, tmp_path / "a.safetensors")
    block.activation = nn.Hardswish()
    with pytest.raises(ValueError, match=r"neck.reduce5 has Hardswish\(\), but would be rebuilt with Silu"):
        engine.save(detector, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match="would be rebuilt with Silu"):
        engine.assign(data, detector)


def test_a_new_run_takes_an_activation_and_the_papers_candidates(tmp_path, monkeypatch, data):
    monkeypatch.setitem(CATALOGUE, inputs.MODEL, inputs.NARROW)
    center, paper = (
        engine.train(data, out=tmp_path / rule, model=inputs.MODEL, activation="lrelu", candidates=rule, **SHORT_RUN)
        for rule in ("center", "box_or_center")
    )
    assert center.history[-1]["loss/box"] != paper.history[-1]["loss/box"]
    config = yaml.safe_load((tmp_path / "box_or_center/config.yaml").read_text())
    assert (config["activation"], config["candidates"]) == ("lrelu", "box_or_center")
    assert isinstance(engine.load(paper.last).neck.reduce5.activation, nn.LeakyReLU)
    few, many = (engine.assign(data, paper.last, candidates=rule) for rule in ("center", "box_or_center"))
    assert all(first.candidates < second.candidates for first, second in zip(few, many, strict=True))
