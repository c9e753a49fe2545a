"""The two-stage detectors through the commands. benchmarks/test_learning.py shows that each learns."""

import json

import cv2
import numpy as np
import pycocotools.mask
import pytest
import torch
import yaml
from PIL import Image

from fastdet import cli, engine, models
from fastdet.losses import sampling
from fastdet.losses.pyramid import Truth
from fastdet.models.catalogue import adapt, entry_of
from tests.data import shapes
from tests.engine.test_training import assert_same_outcome, outcome
from tests.inputs import random_boxes

pytestmark = [pytest.mark.usefixtures("fetched"), pytest.mark.filterwarnings("ignore:__array__ implementation")]
FAMILY = [name for name in models.NAMES if entry_of(name).is_two_stage]
QUICK = {"backbone": "resnet18", "epochs": 1, "batch": 2, "size": [64, 80], "device": "cpu"}


@pytest.fixture(autouse=True)
def _few_rois(monkeypatch):
    monkeypatch.setattr(sampling, "ROIS", 12)
    monkeypatch.setattr(sampling, "POSITIVE_ROIS", 3)
    monkeypatch.setattr("fastdet.models.rcnn.PREDICTED_PROPOSALS", 6)


def with_masks(folder, form="polygons"):
    return shapes.triangles(shapes.triangles(folder, 2, form), 2, form, "val")


def build(name, **options):
    return models.build(name, class_names=shapes.NAMES, backbone="resnet18", **options)


@pytest.mark.parametrize(("name", "form"), [("faster-rcnn", "runs"), ("grid-rcnn", "runs"), ("htc", "yolo")])
def test_it_trains_scores_and_shows_its_assignment(tmp_path, name, form):
    data, out = with_masks(tmp_path / "data", form), tmp_path / "run"
    options = "--backbone", "resnet18", "--epochs", "1", "--batch", "2", "--size", "80", "--device", "cpu"
    assert cli.main(["train", str(data), "--model", name, "--out", str(out), *options]) == 0
    detector, row = engine.load(out / "last.safetensors"), outcome(out)[0][-1]
    metrics = engine.evaluate(data, detector).metrics
    assert ("mask_AP" in metrics, "loss/semantic" in row) == (name == "htc",) * 2
    assert all(metrics[key] == pytest.approx(float(row[key]), abs=1e-6) for key in metrics.keys() & row)
    assert all(own.candidates >= own.positives for own in engine.assign(data, detector, size=320))
    with pytest.raises(ValueError, match=f"{name} has two stages, and only those with one export to ONNX"):
        engine.export(detector, out=tmp_path / "a.onnx")


def test_a_resumed_run_draws_the_same_samples(tmp_path, monkeypatch):
    data, options = with_masks(tmp_path / "data"), QUICK | {"model": "mask-rcnn", "epochs": 2}
    engine.train(data, out=tmp_path / "whole", **options)
    with monkeypatch.context() as patch:
        patch.setattr("fastdet.engine.run_folder.RunFolder.write_results", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.train(data, out=tmp_path / "broken", **options)
    engine.train(out=tmp_path / "broken", resume=True, device="cpu", workers=1)
    assert_same_outcome(tmp_path / "whole", tmp_path / "broken")


def test_htc_learns_stuff_where_the_data_has_it(tmp_path, monkeypatch):
    data = with_masks(tmp_path / "data")
    (data / "stuffthingmaps").mkdir()
    for name in range(2):
        Image.new("L", (shapes.WIDTH, shapes.HEIGHT), 150).save(data / "stuffthingmaps" / f"{name}.png")
    engine.save(build("htc"), tmp_path / "start.safetensors")
    run = engine.train(data, weights=tmp_path / "start.safetensors", out=tmp_path / "run", **QUICK)
    assert engine.load(run.last).semantic.cls["stuff"].bias.argmax() == 150
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["model"] == "htc"


def test_a_mask_model_refuses_data_without_masks_before_it_starts(tmp_path, data, fetched):
    with pytest.raises(ValueError, match=r"htc learns masks, but .* has only boxes; .* --model cascade-rcnn"):
        engine.train(data, model="htc", out=tmp_path / "run", **QUICK)
    assert not fetched
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", FAMILY)
@pytest.mark.parametrize("proposes", [True, False])
def test_images_without_objects_or_proposals_train_and_predict(name, proposes):
    detector, images = build(name), torch.rand(2, 3, 40, 50) * 255
    if not proposes:
        torch.nn.init.constant_(detector.rpn.reg.bias, 99)  # out of the image
    masks = models.Masks(torch.empty(2, 0, 8, 8), semantic=torch.zeros(2, 5, 7))
    losses = detector.loss(images, models.Targets(torch.empty(2, 0, 4), torch.empty(2, 0)), masks)
    sum(losses.values()).backward()
    # DistributedDataParallel waits for every gradient.
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in detector.parameters())
    found = detector.eval().predict(images, max_detections=2)
    assert found.counts.tolist() == [2 * proposes] * 2
    assert not entry_of(name).has_masks or found.masks.shape == (2, 2, 28, 28)


@pytest.mark.parametrize("name", ["grid-rcnn", "htc"])
def test_keeping_the_empty_slots_as_a_gpu_does_changes_nothing(name, monkeypatch):
    detector, images = build(name), torch.rand(2, 3, 64, 64) * 255
    targets = models.Targets(random_boxes(2, 2, size=38), torch.tensor([[1, -1], [-1, -1]]))
    masks = models.Masks(torch.rand(2, 2, 64, 64) > 0.5, semantic=torch.ones(2, 8, 8))
    monkeypatch.setattr("fastdet.losses.rpn.postprocess", _only_four(models.rcnn.rpn.postprocess))

    def run():
        torch.manual_seed(0)
        losses = detector.loss(images, targets, masks)
        return (
            losses,
            torch.autograd.grad(sum(losses.values()), detector.neck.outputs[0].weight),
            detector.predict(images),
        )

    expected = run()
    monkeypatch.setattr(sampling, "_may_count", lambda _: False)
    torch.testing.assert_close(run(), expected, rtol=1e-3, atol=1e-4)


def _only_four(postprocess):
    def cut(*arguments, **options):
        found = postprocess(*arguments, **options)
        found.labels[:, 4:] = -1
        return found

    return cut


def test_predict_draws_masks_and_writes_their_run_lengths(tmp_path, photos):
    torch.nn.init.constant_((detector := build("mask-rcnn")).mask_heads[0].cls.bias, 9)
    (found,) = engine.predict(photos[0], detector, out=tmp_path, size=96, score=0.1, max_detections=2, tile=400)
    (written,) = json.loads((tmp_path / "detections.json").read_text())
    masks = [pycocotools.mask.decode(own["segmentation"]) for own in written["detections"]]
    assert len(masks) == len(found.boxes) > 2
    for mask, own, box in zip(masks, found.masks, found.boxes.numpy(), strict=True):
        np.testing.assert_array_equal(mask, own.array())
        x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask))
        np.testing.assert_allclose([x, y, x + width, y + height], box, atol=1)
    change = cv2.absdiff(cv2.imread(str(next(tmp_path.glob("images/*.jpg")))), cv2.imread(str(photos[0]))).mean(2)
    assert change[np.any(masks, 0)].mean() > 4 * np.median(change[~np.any(masks, 0)]) + 10


def test_each_class_keeps_its_predictors_and_so_does_the_background():
    source, target = build("mask-rcnn"), models.build("mask-rcnn", class_names=["a", "b", "dog"], backbone="resnet18")
    adapt(source, target)
    pooled = torch.randn(3, 256, 7, 7)
    (old_cls, old_reg), (new_cls, new_reg) = (own.box_heads[0](pooled) for own in (source, target))
    torch.testing.assert_close((new_cls[:, 2:], new_reg[..., 2]), (old_cls[:, 1:], old_reg[..., 1]))
    torch.testing.assert_close(target.mask_heads[0].cls.weight[2], source.mask_heads[0].cls.weight[1])


def test_the_sampler_is_even_and_keeps_its_quotas():
    truth = Truth(torch.tensor([[[0.0, 0, 10, 10]]]).expand(3000, 1, 4), torch.zeros(3000, 1, dtype=torch.int64))
    proposals = torch.tensor([[0, 0, 10, 11 + x / 10] for x in range(5)] + [[20 + x, 0, 60, 9] for x in range(18)])
    sample = sampling.sample_rois(proposals.expand(3000, -1, 4), truth, 0.5, False, None)
    assert (sample.gt_index == torch.tensor([0] * 3 + [-1] * 9)).all()
    # Each of the six positives, and of the eighteen negatives, has one chance in two.
    assert sample.boxes.flatten(0, 1).unique(dim=0, return_counts=True)[1].tolist() == pytest.approx(
        [1500] * 24, abs=110
    )


@pytest.mark.parametrize("name", ["grid-rcnn", "htc"])
def test_it_predicts_when_cast_to_bfloat16(name):
    found = build(name).eval().bfloat16().predict(torch.rand(1, 3, 64, 64) * 255, max_detections=2)
    assert (found.counts.item(), found.boxes.dtype) == (2, torch.float32)
