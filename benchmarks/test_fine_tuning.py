"""What the defaults of fine-tuning reach, from Nano's COCO weights. These take about half an hour on one core."""

import json
import random
import statistics

import pytest

from fastdet import engine
from fastdet.engine.run_folder import RunFolder


@pytest.fixture(autouse=True)
def _only_when_asked(pytestconfig, benchmark):
    if not pytestconfig.getoption("learning"):
        pytest.skip("long; pass --learning")


def halves(photos, folder, seed):
    """14 photos to train on and 13 to validate: alternately, or with a seed, shuffled."""
    content = json.loads((photos / "annotations" / "instances_val.json").read_text())
    images = sorted(content["images"], key=lambda image: image["id"])
    if seed:
        random.Random(seed).shuffle(images)
    else:
        images = images[::2] + images[1::2]
    (folder / "annotations").mkdir(parents=True)
    (folder / "images").symlink_to(photos / "images")
    for split, own in ("train", images[:14]), ("val", images[14:]):
        ids = {image["id"] for image in own}
        annotations = [item for item in content["annotations"] if item["image_id"] in ids]
        text = json.dumps(content | {"images": own, "annotations": annotations})
        (folder / "annotations" / f"instances_{split}.json").write_text(text)
    return folder


@pytest.mark.parametrize("seed", range(4))
def test_familiar_photos_do_no_harm(note, real_data, nano_weights, tmp_path, seed):
    data = halves(real_data("coco_photos"), tmp_path / "data", seed)
    last = engine.train(data, weights=nano_weights, out=tmp_path / "run").history[-1]["AP"]
    start = RunFolder(tmp_path / "run").read_state().start_ap
    note(f"Split {seed} of coco_photos: from AP {start:.3f} to {last:.3f}")
    assert last >= start - 0.01


@pytest.mark.parametrize(("name", "epochs", "target"), [("bccd", 20, 0.59), ("nuclei", 40, 0.61)])
def test_new_classes_are_learned(note, real_data, nano_weights, tmp_path, name, epochs, target):
    options = {"weights": nano_weights, "size": 416, "epochs": epochs}
    runs = (engine.train(real_data(name), out=tmp_path / str(seed), seed=seed, **options) for seed in (0, 1))
    aps = [run.history[-1]["AP"] for run in runs]
    note(f"{name} after {epochs} epochs: AP {aps[0]:.3f} and {aps[1]:.3f}")
    assert statistics.mean(aps) >= target
