import functools
import http.server
import json
import os
import threading

import numpy as np
import pytest
import safetensors.torch
import torch

from fastdet import engine, models
from tests.inputs import assert_identical

VERSION_1 = {
    "format_version": 1,
    "model": "yolov1-r18",
    "options": {"depthwise": True},
    "class_names": ["chat", "犬"],
    "preprocessing": {"size": [320, 480], "fill": 0},
    "score_threshold": 0.02,
    "iou_threshold": 0.4,
}


def version_2(pixel_range="bit_depth", **changes):
    return VERSION_1 | {
        "format_version": 2,
        "preprocessing": VERSION_1["preprocessing"] | {"pixel_range": pixel_range, "turns": False} | changes,
    }


def test_a_file_of_version_1_opens_whole_and_is_saved_as_version_2(tmp_path):
    tensors = models.build("yolov1-r18", 2, depthwise=True).state_dict()
    safetensors.torch.save_file(tensors, tmp_path / "a.safetensors", {"fastdet": json.dumps(VERSION_1)})
    detector = engine.load(tmp_path / "a.safetensors")
    assert_identical(detector.state_dict(), tensors)
    engine.save(detector.to(memory_format=torch.channels_last), tmp_path / "b.safetensors")
    with safetensors.safe_open(tmp_path / "b.safetensors", "pt") as file:
        assert json.loads(file.metadata()["fastdet"]) == version_2() | {"split": "by_position"}
    assert_identical(engine.load(tmp_path / "b.safetensors").state_dict(), tensors)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (None, "not written by fastdet"),
        (VERSION_1 | {"format_version": 3}, "format version is 3.*upgrade fastdet"),
        (VERSION_1 | {"format_version": None}, "format_version is None"),
        (VERSION_1 | {"format_version": 2}, "damaged: it lacks 'pixel_range'"),
        (VERSION_1 | {"score_threshold": 7}, "score_threshold is 7.0 but must be from 0 to 1"),
        (VERSION_1 | {"class_names": "cat"}, "damaged: .*class_names"),
        ([1], "description is damaged"),
        *((version_2(wrong), "damaged: .*pixel_range") for wrong in ([5, 5], [9, 1], [1], [0, 1e999], "auto", None)),
        (version_2(fill=300), "damaged: fill is 300"),
        (version_2(size=[0, 32]), "damaged: size is"),
        (VERSION_1 | {"preprocessing": 3}, "description is damaged"),
        (VERSION_1, "tensors do not fit yolov1-r18"),
    ],
)
def test_other_safetensors_are_refused(tmp_path, description, message):
    safetensors.torch.save_file(
        {"a": torch.ones(1)}, tmp_path / "a.safetensors", description and {"fastdet": json.dumps(description)}
    )
    with pytest.raises(ValueError, match=f"cannot load .*a.safetensors: .*{message}"):
        engine.load(tmp_path / "a.safetensors")


def test_a_failed_save_leaves_the_earlier_file(tmp_path, nano, monkeypatch):
    engine.save(nano, path := tmp_path / "a.safetensors")
    before = path.read_bytes()
    with pytest.raises(ValueError, match="do not fit"):
        engine.save(models.for_inference(nano), path)
    monkeypatch.setattr(os, "fsync", functools.partial(os.read, -1))
    with pytest.raises(OSError, match="Bad file"):
        engine.save(models.build("yolox-nano"), path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_of_yoloxs_trainer(tmp_path, nano, nano_weights, zipped, caplog):
    state = {f"module.{key}": tensor for key, tensor in torch.load(nano_weights)["model"].items()}
    content = {
        "start_epoch": 3,
        "model": state,
        "optimizer": {"state": {}},
        "best_ap": np.float64(0.3),
        "curr_ap": None,
    }
    torch.save(content, tmp_path / "best_ckpt.pth", _use_new_zipfile_serialization=zipped)
    detector = engine.load(tmp_path / "best_ckpt.pth")
    assert_identical(detector.state_dict(), nano.state_dict())
    assert (detector.description.class_names[::79], caplog.text) == (("person", "toothbrush"), "")


def test_diverged_weights_are_refused(tmp_path):
    (detector := models.build("yolox-nano")).head.levels[0].reg.bias.data[0] = torch.nan
    engine.save(detector, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=r"head.levels.0.reg.bias is not finite"):
        engine.load(tmp_path / "a.safetensors")


def test_pickled_code_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Payload()}, tmp_path / "a.pth")
    with pytest.raises(ValueError, match="never runs pickled code"):
        engine.load(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("suffix", [".pth", ".safetensors", ".onnx"])
@pytest.mark.parametrize("length", [0, 3, 100_000])
def test_a_cut_file_is_named(tmp_path, nano_weights, suffix, length):
    (path := tmp_path / f"cut{suffix}").write_bytes(nano_weights.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"cannot load .*cut{suffix}"):
        engine.Predictor(path)


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A local server in place of the official release; give its folder."""
    (folder := tmp_path / "release").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("FASTDET_WEIGHTS_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
        yield folder
        server.shutdown()


def test_coco_is_fetched_once_and_a_broken_download_is_not_kept(release, nano, nano_weights):
    with pytest.raises(OSError, match=r"cannot fetch http.*/yolox_s.pth: .*offline.*put it at .*cache"):
        engine.load("coco")
    (release / "yolox_nano.pth").write_bytes(nano_weights.read_bytes()[:-9999])
    with pytest.raises(OSError, match="truncated"):
        engine.load("coco", model="yolox-nano")
    (release / "yolox_nano.pth").write_bytes(nano_weights.read_bytes())
    engine.load("coco", model="yolox-nano")
    (release / "yolox_nano.pth").unlink()
    assert_identical(engine.load("coco", model="yolox-nano").state_dict(), nano.state_dict())
    with pytest.raises(ValueError, match="yolov1-r18 has no official COCO weights"):
        engine.load("coco", model="yolov1-r18")
