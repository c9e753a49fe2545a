"""Writes version_1.tar.xz and version_1.json. Run it with commit 580a04c as the fastdet that Python finds:

PYTHONPATH=CHECKOUT_OF_580a04c python tests/stored/make_version_1.py
"""

import json
import re
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import inputs

from fastdet import engine
from fastdet.data.reading import read_for_training
from fastdet.engine import training, weights
from fastdet.engine.run_folder import RunFolder
from fastdet.models.catalogue import CATALOGUE

HERE = Path(__file__).parent
EPOCHS, STOPPED_AFTER = 82, 80
RECIPE = {
    "batch": 2,
    "size": [64, 64],
    "optimizer": "adamw",
    "lr": 0.02,
    "ema": 0.5,
    "precision": "float32",
    "eval_every": 80,
}
RECIPE |= {"mosaic": 0.0, "hsv": 0.0, "multi_scale": [1.0, 1.0], "warmup": 2, "final_epochs": 1}


def train_and_keep_half(data, run, kept):
    write_results = RunFolder.write_results

    def write_and_copy(folder, average, history, **options):
        write_results(folder, average, history, **options)
        if len(history) == STOPPED_AFTER:
            shutil.copytree(run, kept, ignore=shutil.ignore_patterns("*.jpg", "*.png", "events.*"))

    with mock.patch.object(RunFolder, "write_results", write_and_copy):
        history = engine.train(data, out=run, model=inputs.MODEL, epochs=EPOCHS, device="cpu", **RECIPE).history
    config = kept / "config.yaml"
    config.write_text(re.sub(r"(?m)^data: .*", "data: /data/shapes", config.read_text()))  # as if it had moved since
    return history


def predictions(images, file):
    found = engine.predict(images, file, score=0.0, max_detections=3, device="cpu")
    return [{name: getattr(own, name).tolist() for name in ("boxes", "scores", "labels")} for own in found]


def digests(folder):
    for number, (name, write) in enumerate(inputs.LAYOUTS.items()):
        splits = read_for_training(write(folder / str(number)))[:2]
        for with_masks in [False, True] if "polygons" in name else [False]:
            yield name + ", with masks" * with_masks, "".join(training._digest(split, with_masks) for split in splits)


def without_owner(entry):
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


def main(folder):
    assert weights.FORMAT_VERSION == 1
    CATALOGUE[inputs.MODEL] = inputs.NARROW
    kept, images = folder / "kept", inputs.probes(folder / "probes")
    history = train_and_keep_half(inputs.run_data(folder / "data"), folder / "run", kept / "run")
    engine.export(kept / "run" / "last.safetensors", out=kept / "export.onnx", score=0.0)
    expected = {
        "predictions": {name: predictions(images, kept / name) for name in ("run/last.safetensors", "export.onnx")},
        "next_epoch": history[STOPPED_AFTER],
        "digests": dict(digests(folder / "layouts")),
    }
    (HERE / "version_1.json").write_text(json.dumps(expected, indent=1) + "\n")
    with tarfile.open(HERE / "version_1.tar.xz", "w:xz") as archive:
        archive.add(kept, ".", filter=without_owner)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
