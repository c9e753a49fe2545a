"""Every command must see a 16-bit image as training did."""

import shutil

import cv2
import numpy as np
import pytest
import yaml

from fastdet import cli, engine
from fastdet.data import depth
from fastdet.data.sources import list_files
from fastdet.models.catalogue import CATALOGUE
from tests.data import shapes
from tests.stored import inputs

QUICK = {"epochs": 1, "batch": 2, "size": 64, "device": "cpu", "precision": "float32"}
RANGE = (51000.0, 52020.0)


@pytest.fixture(scope="module", autouse=True)
def narrow():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(CATALOGUE, inputs.MODEL, inputs.NARROW)
        patch.setattr("fastdet.engine.plots.plot_history", lambda _, path: path.touch())  # it is slow
        yield


@pytest.fixture(scope="module")
def thermal(tmp_path_factory):
    for split in "train", "val":
        shapes.coco(folder := tmp_path_factory.getbasetemp() / "thermal", list(map(shapes.rows_of, range(2))), split)
    for path in folder.glob("*/*.png"):
        cv2.imwrite(str(path), 51000 + 4 * cv2.imread(str(path)).max(2).astype(np.uint16))
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, thermal):
    return engine.train(thermal, model=inputs.MODEL, out=tmp_path_factory.mktemp("run"), **QUICK)


@pytest.fixture
def ranges(monkeypatch):
    """Lists the range of each image that is cut to 8 bits."""
    used, stretched = [], depth._stretched
    monkeypatch.setattr(depth, "_stretched", lambda pixels, *ends: used.append(ends) or stretched(pixels, *ends))
    return used


def test_training_validation_and_fine_tuning_use_the_stored_range(tmp_path, thermal, run, ranges):
    assert engine.load(run.last).description.preprocessing.pixel_range == RANGE
    warmer = shutil.copytree(thermal, tmp_path / "warmer")
    for path in warmer.glob("*/*.png"):
        cv2.imwrite(str(path), cv2.imread(str(path), cv2.IMREAD_UNCHANGED).clip(51200))
    tuned = engine.train(warmer, weights=run.last, out=tmp_path / "tuned", **QUICK)
    assert ranges == [RANGE] * 8  # the starting weights are scored on both splits too
    assert engine.load(tuned.last).description.preprocessing.pixel_range == RANGE


def test_a_resumed_run_does_not_choose_again(tmp_path, run, ranges, monkeypatch):
    monkeypatch.delattr("fastdet.engine.training.choose_pixel_range")
    engine.train(out=shutil.copytree(run.last.parent, tmp_path / "run"), resume=True, device="cpu")
    assert set(ranges) == {RANGE}


def test_the_other_commands_use_it_and_mark_their_folders(tmp_path, thermal, run, ranges):
    engine.predict(thermal / "val", run.last, out=tmp_path / "predict")
    engine.evaluate(thermal, run.last, out=tmp_path / "eval")
    engine.assign(thermal, run.last, out=tmp_path / "assign")
    engine.Predictor(run.last)(np.full((8, 8), 51500, np.uint16))
    assert ranges == [RANGE] * 7
    assert len(list(tmp_path.glob("*/.fastdet-output"))) == 3
    with pytest.raises(FileNotFoundError, match="holds no images or videos; passed over"):
        list_files(tmp_path)


def test_a_folder_of_the_users_is_not_marked(tmp_path, thermal, run):
    (tmp_path / "notes.txt").touch()
    engine.predict(thermal / "val", run.last, out=tmp_path)
    assert not (tmp_path / ".fastdet-output").exists()


@pytest.mark.slow
def test_an_export_uses_it(tmp_path, thermal, run, ranges):
    engine.predict(thermal / "val", engine.export(run.last, out=tmp_path / "a.onnx", raw=True))
    assert ranges == [RANGE] * 2


def test_images_of_another_range_are_said_once(tmp_path, thermal, run, caplog):
    engine.predict(thermal / "val", run.last)
    assert not caplog.messages
    for name in "ab":
        cv2.imwrite(str(tmp_path / f"{name}.png"), np.arange(4096, dtype=np.uint16).reshape(64, 64))
    engine.predict(tmp_path, run.last)
    (message,) = caplog.messages
    assert "trained on 51000 to 52020" in message


def test_a_config_of_a_later_version_is_refused(tmp_path, run, capsys):
    config = shutil.copytree(run.last.parent, tmp_path / "run") / "config.yaml"
    settings = yaml.safe_load(config.read_bytes())
    assert settings["format_version"] == 2
    config.write_text(yaml.safe_dump(settings | {"format_version": 3}))
    for arguments in ["--resume", "--out", config.parent], ["--config", config, "--out", tmp_path / "new"]:
        assert cli.main(["train", *map(str, arguments)]) == 1
        assert "config.yaml: its format version is 3" in capsys.readouterr().err
