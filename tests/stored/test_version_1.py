"""What commit 580a04c wrote must open, predict and resume in every later release. make_version_1.py made the files."""

import json
import tarfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml

from fastdet import cli, engine, models
from fastdet.engine.learner import Learner
from fastdet.engine.recipe import choose_recipe
from fastdet.engine.run_folder import RunFolder
from fastdet.losses import ota_loss
from fastdet.models.catalogue import CATALOGUE
from tests.stored import inputs

HERE = Path(__file__).parent
EXPECTED = json.loads((HERE / "version_1.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setitem(CATALOGUE, inputs.MODEL, inputs.NARROW)
    monkeypatch.setattr("fastdet.engine.plots.plot_history", lambda _, path: path.touch())  # it is slow
    with tarfile.open(HERE / "version_1.tar.xz") as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    return tmp_path / "stored"


def assert_predicts_as_then(weights, name, folder):
    found = engine.predict(inputs.probes(folder), weights, score=0.0, max_detections=3, device="cpu")
    for own, expected in zip(found, EXPECTED["predictions"][name], strict=True):
        assert own.labels.tolist() == expected["labels"]
        torch.testing.assert_close(own.scores, torch.tensor(expected["scores"]), rtol=1e-3, atol=0)
        torch.testing.assert_close(own.boxes, torch.tensor(expected["boxes"]), rtol=0, atol=0.02)


@pytest.mark.parametrize("name", EXPECTED["predictions"])
def test_weights_and_exports_predict_what_they_did(stored, tmp_path, name):
    assert_predicts_as_then(stored / name, name, tmp_path)


def test_weights_that_are_saved_again_predict_the_same(stored, tmp_path):
    engine.export(stored / "run/last.safetensors", out=tmp_path / "again.safetensors")
    assert_predicts_as_then(tmp_path / "again.safetensors", "run/last.safetensors", tmp_path)


def test_a_half_finished_run_resumes_to_its_end(stored, tmp_path):
    run = engine.train(inputs.run_data(tmp_path / "data"), out=stored / "run", resume=True, device="cpu")
    assert [row["epoch"] for row in run.history] == list(range(1, 83))
    expected = {name: value for name, value in EXPECTED["next_epoch"].items() if name != "seconds"}
    assert {name: run.history[80][name] for name in expected} == pytest.approx(expected, rel=1e-2)
    assert engine.load(run.last).description.class_names == ("cat", "dog")
    assert engine.load(run.last).description.split == "by_position"


def test_a_config_starts_a_run_with_its_settings(stored, tmp_path):
    config, data, out = stored / "run/config.yaml", inputs.run_data(tmp_path / "data"), tmp_path / "new"
    changes = "--epochs", "1", "--warmup", "0", "--device", "cpu"
    assert cli.main(["train", str(data), "--config", str(config), "--out", str(out), *changes]) == 0
    then, now = (yaml.safe_load(path.read_bytes()) for path in (config, out / "config.yaml"))
    assert {name for name in then if now[name] != then[name]} == {"data", "epochs", "warmup"}


class LabelsAcceptedError(Exception):
    """Stops a run once its labels have been compared."""


def resume_with_digest(run, data, digest, model, monkeypatch):
    with safetensors.safe_open(run / "state.safetensors", "pt") as file:
        metadata = file.metadata()
    metadata["fastdet.state"] = json.dumps(json.loads(metadata["fastdet.state"]) | {"data_digest": digest})
    tensors = safetensors.torch.load((run / "state.safetensors").read_bytes())
    safetensors.torch.save_file(tensors, run / "state.safetensors", metadata)
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(inputs.MODEL, model))

    def stop(*_, **__):
        raise LabelsAcceptedError

    monkeypatch.setattr("fastdet.engine.training.choose_recipe", stop)
    engine.train(data, out=run, resume=True, device="cpu")


@pytest.mark.parametrize("name", EXPECTED["digests"])
def test_a_run_on_any_layout_still_knows_its_labels(stored, tmp_path, monkeypatch, name):
    data = inputs.LAYOUTS[name.removesuffix(", with masks")](tmp_path / "data")
    model = "mask-rcnn" if name.endswith("with masks") else inputs.MODEL
    with pytest.raises(LabelsAcceptedError):
        resume_with_digest(stored / "run", data, EXPECTED["digests"][name], model, monkeypatch)


def test_a_run_on_other_labels_is_refused(stored, tmp_path, monkeypatch):
    data, digest = inputs.coco(tmp_path / "data"), EXPECTED["digests"]["coco, held out"]
    with pytest.raises(ValueError, match="are not those that the run"):
        resume_with_digest(stored / "run", data, digest, inputs.MODEL, monkeypatch)


def test_an_ota_run_keeps_its_box_loss(stored):
    config = stored / "run/config.yaml"
    config.write_text(config.read_text().replace(inputs.MODEL, "ota"))
    settings = RunFolder(stored / "run").read_config()
    given = {name: settings[name] for name in ("candidates", "weigh_by_iou")}
    detector, images = models.build("ota", 2, backbone="resnet18"), torch.randint(256, (1, 3, 64, 64))
    targets = models.Targets(torch.tensor([[[4.0, 6, 50, 40], [30, 30, 44, 60]]]), torch.tensor([[0, 1]]))
    for options, weigh_by_iou in (given, True), ({}, False):
        recipe = choose_recipe(
            options, {"size": 64, "precision": "float32"}, images=8, val_images=8, is_fine_tuning=False, ranks=1
        )
        Learner(detector, recipe, torch.device("cpu"))
        expected = ota_loss(*detector(images), (64, 64), *targets, weigh_by_iou=weigh_by_iou)
        torch.testing.assert_close(detector.loss(images, targets), expected.parts)
