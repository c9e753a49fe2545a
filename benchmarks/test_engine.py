"""Predicting on a folder, and scoring, through the Python API."""

import json

import numpy as np
import pytest
import torch

from fastdet import engine
from tests.peers import yolox_models
from tests.peers.coco_metrics import pycocotools_metrics
from tests.peers.frameworks import peer


@pytest.mark.parametrize("contender", ["fastdet", "YOLOX", "YOLOX, in batches of 8"])
@pytest.mark.parametrize(("variant", "size", "images"), [("nano", 416, 27), ("s", 640, 8)])
def test_predict(race, require, real_data, nano_weights, tmp_path, variant, size, images, contender):
    """From the files to boxes in their pixels. Only Nano has trained weights; the other finds nothing."""
    peer(require, "yolox")
    paths, theirs = sorted(real_data("coco_photos/images").iterdir())[:images], yolox_models.build(variant).eval()
    theirs.head.initialize_biases(0.01)
    if variant == "nano":
        theirs.load_state_dict(torch.load(nano_weights)["model"])
    torch.save(theirs.state_dict(), tmp_path / "weights.pth")
    predictor = engine.Predictor(tmp_path / "weights.pth", score=0.25, device="cpu")

    def ours():
        return [found.scores for found in predictor.stream(paths)]

    def stock():
        return [
            rows[:, 4] * rows[:, 5]
            for rows in yolox_models.detect(theirs, paths, size, 0.25, 1 if contender == "YOLOX" else 8)
        ]

    torch.testing.assert_close(ours(), stock(), rtol=0, atol=1e-4)
    race("predict", f"yolox-{variant}, {images} photos", contender, ours if contender == "fastdet" else stock, target=2)


def all_of_val2017(folder, boxes_folder):
    """Its real boxes, with 60 detections an image: jittered copies of them, some with another class."""
    generator, images, annotations, results = np.random.default_rng(0), [], [], []
    (path,) = boxes_folder.glob("*.txt")
    for image, line in enumerate(path.read_text().splitlines()):
        images.append({"id": image})
        if not (rows := [list(map(float, part.split(","))) for part in line.split()[1:]]):
            continue
        boxes, labels = np.array(rows)[:, :4], np.array(rows)[:, 4].astype(int)
        boxes[:, 2:] -= boxes[:, :2]
        for box, label in zip(boxes.tolist(), labels.tolist(), strict=True):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image,
                    "category_id": label,
                    "bbox": box,
                    "area": box[2] * box[3],
                    "iscrowd": 0,
                }
            )
        source, noise = generator.integers(len(boxes), size=60), generator.normal(0, 0.12, (60, 4))
        found = (boxes[source] + noise * np.tile(boxes[source, 2:], 2)).round(2).tolist()
        guesses = np.where(generator.random(60) < 0.6, labels[source], generator.integers(80, size=60)).tolist()
        for box, label, score in zip(found, guesses, np.exp(-5 * abs(noise).sum(1)).round(5).tolist(), strict=True):
            results.append({"image_id": image, "category_id": label, "bbox": box, "score": score})
    content = {"images": images, "annotations": annotations, "categories": [{"id": label} for label in range(80)]}
    for name, value in ("labels", content), ("results", results):
        (folder / f"{name}.json").write_text(json.dumps(value))
    return folder / "labels.json", folder / "results.json"


@pytest.mark.parametrize("contender", ["fastdet", "pycocotools"])
@pytest.mark.parametrize("data", ["COCO's example, 100 images", "val2017, 5,000 images"])
def test_scoring(race, real_data, tmp_path, data, contender):
    """From the two files to the metrics."""
    if "example" in data:
        files = [real_data(f"coco_eval/instances_val2014_{name}.json") for name in ("100", "fakebbox100_results")]
    else:
        files = all_of_val2017(tmp_path, real_data("coco_boxes"))

    def ours():
        return list(engine.evaluate(files[0], results=files[1]).metrics.values())

    def theirs():
        return pycocotools_metrics(*files).stats.tolist()

    if contender != "fastdet":
        assert ours() == pytest.approx(theirs(), abs=1e-12)
    race("Scoring", data, contender, ours if contender == "fastdet" else theirs, target=10)
