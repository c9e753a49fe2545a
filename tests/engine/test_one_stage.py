"""The one-stage family through the commands. benchmarks/test_learning.py shows that each learns."""

import onnx
import pytest
import torch
import yaml

from fastdet import cli, engine, losses, models
from fastdet.engine.recipe import choose_recipe
from fastdet.models.catalogue import adapt, entry_of, is_on_a_pyramid
from tests.engine.test_training import assert_same_outcome, outcome

pytestmark = [pytest.mark.usefixtures("fetched"), pytest.mark.filterwarnings("ignore::FutureWarning")]
FAMILY = [name for name in models.NAMES if is_on_a_pyramid(name) and not entry_of(name).is_two_stage]
QUICK = {"backbone": "resnet18", "epochs": 1, "batch": 2, "size": [64, 80], "device": "cpu"}


@pytest.mark.parametrize("name", FAMILY)
def test_it_trains_scores_and_shows_its_assignment(tmp_path, data, fetched, name):
    options = "--backbone", "resnet18", "--epochs", "1", "--batch", "2", "--size", "80", "--device", "cpu"
    assert cli.main(["train", str(data), "--model", name, "--out", str(tmp_path), *options]) == 0
    config, detector = (
        yaml.safe_load((tmp_path / "config.yaml").read_text()),
        engine.load(tmp_path / "last.safetensors"),
    )
    assert (fetched, config["backbone"], detector.description.model) == (["resnet18.tv_in1k"], "resnet18", name)
    body = detector.backbone.body
    zero_at_first = body.layer4[0].bn1.bias, body.layer1[0].bn1.bias, body.layer4[0].bn1.running_mean
    assert [bool(tensor.any()) for tensor in zero_at_first] == [True, False, False]
    assert engine.evaluate(data, detector).metrics["AP"] == pytest.approx(
        float(outcome(tmp_path)[0][-1]["AP"]), abs=1e-6
    )
    assert all(own.candidates >= own.positives > 0 for own in engine.assign(data, detector) if own.size > 30)


def test_ghms_momentum_survives_a_resume(tmp_path, data, monkeypatch):
    options = QUICK | {"model": "ghm", "epochs": 2}
    engine.train(data, out=tmp_path / "whole", **options)
    with monkeypatch.context() as patch:
        patch.setattr("fastdet.engine.run_folder.RunFolder.write_results", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.train(data, out=tmp_path / "broken", **options)
    run = engine.train(out=tmp_path / "broken", resume=True, device="cpu")
    assert_same_outcome(tmp_path / "whole", tmp_path / "broken")
    assert engine.load(run.last).class_counts.any()


def test_a_yolov1_run_of_an_earlier_release_keeps_its_recipe(tmp_path, data, monkeypatch):
    monkeypatch.setattr("fastdet.engine.epochs.Loop.run", lambda loop, history: history.append({"AP": 0, "epoch": 1}))
    engine.train(data, model="yolov1-r18", out=tmp_path, epochs=1, size=64, device="cpu")
    config = yaml.safe_load((path := tmp_path / "config.yaml").read_text())
    assert (config["scale"], config["squared_weight"]) == ([0.5, 1.5], 5)
    path.write_text(
        yaml.safe_dump(
            {
                name: config[name]
                for name in config.keys() - {"format_version", "squared_weight", "schedule", "clip", "backbone"}
            }
        )
    )
    engine.train(out=tmp_path, resume=True, device="cpu")
    assert yaml.safe_load(path.read_text()) == config | {"scale": [0.25, 3.3], "squared_weight": 0}


def lively(name):
    """Initial weights would give every anchor the same score."""
    detector = models.build(name, 3, **{} if "yolox" in name else {"backbone": "resnet18"}).eval()
    for key, weight in detector.head.named_parameters():
        if weight.dim() == 4 and "yolox" not in name:
            torch.nn.init.normal_(weight, std=0.03 if "tower" in key or "cls" in key else 0.003)
    return detector


@pytest.mark.parametrize(
    ("name", "raw"),
    [("fsaf", False), ("foveabox", True), ("vfnet", False), ("fcos", False), ("atss", False), ("ghm", True)],
)
def test_an_export_predicts_as_pytorch_does(tmp_path, photos, name, raw):
    detector = lively(name)
    path = engine.export(detector, out=tmp_path / "a.onnx", size=(90, 120), raw=raw, score=0.001)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    (found,), (expected,) = (
        engine.predict(photos[0], own, size=(90, 120), score=0.001, max_detections=8) for own in (path, detector)
    )
    assert len(found.boxes) > 3
    torch.testing.assert_close(
        *((own.boxes, own.scores, own.labels) for own in (found, expected)), rtol=1e-3, atol=1e-2
    )


def test_end_to_end_starts_from_yolox_and_needs_no_nms(tmp_path, data, nano_weights, photos):
    settings = {"epochs": 30, "batch": 4, "size": 96, "eval_every": 30, "mosaic": 0, "hsv": 0, "flip": 0, "lr": 3e-3}
    run = engine.train(data, model="yolox-nano-e2e", weights=nano_weights, out=tmp_path / "run", **settings)
    assert run.history[-1]["AP50"] > 0.8
    path = engine.export(run.last, out=tmp_path / "a.onnx")
    assert "NonMaxSuppression" not in {node.op_type for node in onnx.load(path).graph.node}
    assert engine.evaluate(data, path).metrics["AP50"] == pytest.approx(run.history[-1]["AP50"], abs=0.01)
    with pytest.raises(ValueError, match="those of yolox-nano, not yolox-s-e2e"):
        engine.train(data, model="yolox-s-e2e", weights=nano_weights, out=tmp_path / "other")


def test_the_selector_sends_no_gradient_into_the_rest():
    detector, images = models.build("yolox-nano-e2e", 2), torch.rand(2, 3, 64, 64) * 255
    detector.loss(images, models.Targets(torch.tensor([[[9.0, 9, 50, 50]]] * 2), torch.ones(2, 1)))[
        "selection"
    ].backward()
    assert all(("selector" in key) == (weight.grad is not None) for key, weight in detector.named_parameters())


def test_fsaf_is_retinanet_and_half_the_anchor_free_branch():
    detector, images = lively("fsaf"), torch.rand(1, 3, 64, 96) * 255
    targets, (reg, cls) = models.Targets(torch.tensor([[[9.0, 9, 50, 50]]]), torch.ones(1, 1)), detector(images)
    cells = reg.shape[1] // 10
    free = losses.fsaf_loss(reg[:, :cells], cls[:, :cells], (64, 96), *targets)
    anchored = losses.retinanet_loss(reg[:, cells:], cls[:, cells:], (64, 96), *targets)
    torch.testing.assert_close(sum(detector.loss(images, targets).values()), anchored.total + free.total / 2)
    found = detector.predict(images, score_threshold=0).anchor_index
    assert found.min() < cells <= found.max()


def test_each_anchors_class_keeps_its_predictor():
    source, target = lively("retinanet"), models.build("ghm", class_names=["2", "new"], backbone="resnet18").eval()
    adapt(source, target)
    images = torch.rand(1, 3, 64, 64) * 255
    torch.testing.assert_close(target(images)[1][..., 0], source(images)[1][..., 2])


def test_the_default_recipe_is_the_papers():
    recipe = choose_recipe(
        {},
        {**entry_of("atss").recipe, "size": 1024, "precision": "float32"},
        images=118_000,
        val_images=5000,
        is_fine_tuning=False,
        ranks=8,
    )
    assert (recipe.epochs, recipe.batch, recipe.optimizer, recipe.weight_decay, recipe.mosaic) == (
        12,
        16,
        "sgd",
        1e-4,
        0,
    )
    assert recipe.warmup * 118_000 / 16 == pytest.approx(500)
    assert list(map(recipe.learning_rate, (0.1, 8, 8.01, 11, 11.01))) == pytest.approx([0.01, 0.01, 1e-3, 1e-3, 1e-4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "atss", "backbone": "resnet20"}, "backbone is 'resnet20'; use one of"),
        ({"backbone": "resnet18"}, "yolox-s has no option backbone"),
    ],
)
def test_a_wrong_backbone_is_named(tmp_path, data, options, message):
    with pytest.raises(ValueError, match=message):
        engine.train(data, out=tmp_path, **options)
