"""Train, resume, eval and predict on a GPU, through the real command and with its defaults, against the CPU."""

import csv
import json
import shutil
import subprocess
import time

import pytest
import torch

from fastdet import engine, models
from tests.commands import command_line, repeat_photos, run_command

LOSS_TOLERANCE = 0.1  # half precision changes some assignments, and each device draws its own RoIs
PHOTOS = 8


@pytest.fixture
def settings(real_data, nano_weights, is_rehearsal, set_threads, tmp_path, model):
    """Those of a short run. It starts from a file, so nothing is fetched."""
    set_threads(1 if is_rehearsal else 4)
    weights = nano_weights
    if model != "yolox-nano":
        options = {} if "yolo" in model else {"backbone": "resnet18"}
        engine.save(models.build(model, **options), weights := tmp_path / "start.safetensors")
    data = repeat_photos(real_data("coco_photos"), tmp_path / "data", train=4, val=PHOTOS)
    size = 416 if model == "yolox-nano" and not is_rehearsal else 192
    yield data, {"weights": weights, "epochs": 2, "eval_every": 2, "batch": 2, "size": size, "lr": 2e-5}
    shutil.rmtree(tmp_path)  # a run's files take 400 MB


def kill_after_an_epoch(command, run):
    with subprocess.Popen(command) as process:
        while not (run / "state.safetensors").exists():
            assert process.poll() is None, f"fastdet train ended with status {process.returncode} before an epoch did"
            time.sleep(0.002)
        process.kill()


def assert_losses_are_the_cpus(run, data, options):
    def totals(history):
        return [sum(float(value) for name, value in row.items() if name.startswith("loss/")) for row in history]

    expected = engine.train(data, out=run.with_name("on-cpu"), device="cpu", precision="float32", **options)
    with (run / "metrics.csv").open(newline="") as file:
        assert totals(csv.DictReader(file)) == pytest.approx(totals(expected.history), rel=LOSS_TOLERANCE)


@pytest.mark.parametrize("model", ["yolox-nano", "yolov1-r18", "atss", "mask-rcnn"])
def test_train_resume_eval_and_predict(gpu, settings, tmp_path, model):
    (data, options), run = settings, tmp_path / "run"
    kill_after_an_epoch(command_line("train", data, out=run, device=gpu, **options), run)
    resumed = run_command("train", "--resume", out=run, device=gpu)
    assert [line.split()[1] for line in resumed.stderr.splitlines() if line.startswith("epoch ")] == ["2/2"]
    assert_losses_are_the_cpus(run, data, options)
    weights = run / "last.safetensors"
    before, after = (engine.load(path).parameters() for path in (options["weights"], weights))
    assert not all(map(torch.equal, before, after))

    metrics = json.loads(run_command("eval", data, "--json", weights=weights, device=gpu, out=tmp_path / "eval").stdout)
    assert metrics["AP"] == pytest.approx(engine.evaluate(data, weights, device="cpu").metrics["AP"], abs=0.02)
    assert metrics["AP"] > 0.03 or model != "yolox-nano"  # only that one has been trained

    photos = sorted(data.glob("val/*.jpg"))
    limits = {"score": 0, "max_detections": 5}
    run_command("predict", *photos, weights=weights, device=gpu, out=tmp_path / "found", **limits)
    found = json.loads((tmp_path / "found" / "detections.json").read_bytes())
    for image, expected in zip(found, engine.predict(photos, weights, device="cpu", **limits), strict=True):
        assert [own["score"] for own in image["detections"]] == pytest.approx(expected.scores.tolist(), abs=0.05)


@pytest.mark.parametrize("model", ["yolox-nano"])
def test_compiled_training_learns_the_same(gpu, is_rehearsal, settings, tmp_path, model):
    (data, options), run = settings, tmp_path / "run"
    options |= {"epochs": 3}  # a CUDA graph is replayed only after its warm-up and its recording
    run_command("train", data, "--compile", without_compiler=is_rehearsal, out=run, device=gpu, **options)
    assert_losses_are_the_cpus(run, data, options)
