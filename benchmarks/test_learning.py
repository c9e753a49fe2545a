"""Each model learns eight real images by heart, through `train`. On one core each takes minutes."""

import json
import shutil

import numpy as np
import pytest

from fastdet import engine, models
from fastdet.data.account import Account
from fastdet.data.reading import read_split
from fastdet.models.catalogue import entry_of, is_on_a_pyramid

IMAGES, COPIES, EPOCHS, BATCH = 8, 50, 2, 4  # 200 steps
SIZE, LEAST_SIDE = (128, 160), 0.1  # the latter as a share of the image; it makes two cells of the finest level


def eight_images(data, folder, least_side, most_objects=100):
    """The first whose objects are all large enough for so small a size."""
    dataset = read_split(data, "train").cleaned(Account())
    objects, paths = dataset.objects, dataset.image_paths()
    is_small = objects.boxes[:, 2:].min(1) < least_side * dataset.sizes[objects.image].max(1)
    is_crowded = np.bincount(objects.image)[objects.image] > most_objects
    chosen = np.setdiff1d(objects.image, objects.image[is_small | is_crowded])[:IMAGES]
    assert len(chosen) == IMAGES
    (folder / "annotations").mkdir(parents=True)
    for split, images in {"train": np.tile(chosen, COPIES), "val": chosen}.items():
        (folder / split).mkdir()
        content = {
            "images": [],
            "annotations": [],
            "categories": [{"id": label, "name": name} for label, name in enumerate(dataset.class_names)],
        }
        for number, image in enumerate(images):
            (folder / split / f"{number}.jpg").symlink_to(paths[image])
            content["images"].append({"id": number, "file_name": f"{number}.jpg"})
            for row in np.flatnonzero(objects.image == image):
                box = {"bbox": objects.boxes[row].tolist(), "category_id": int(objects.label[row])}
                box["segmentation"] = dataset.masks[row]
                content["annotations"].append(box | {"id": len(content["annotations"]) + 1, "image_id": number})
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture
def overfit(note, device, tmp_path, pytestconfig, monkeypatch):
    if not pytestconfig.getoption("learning"):
        pytest.skip("pass --learning")
    # A quarter of the usual RoIs is plenty for images this small.
    monkeypatch.setattr("fastdet.losses.sampling.ROIS", 128)
    monkeypatch.setattr("fastdet.losses.sampling.POSITIVE_ROIS", 32)

    def overfit(data, model, **options):
        settings = {"epochs": EPOCHS, "batch": BATCH, "size": SIZE, "mosaic": 0, "hsv": 0, "flip": 0, "device": device}
        last = engine.train(data, model=model, out=tmp_path / "run", **settings | options).history[-1]
        shutil.rmtree(tmp_path / "run")
        figures = ", ".join(f"{name} {value:.3f}" for name, value in last.items() if "AP" in name)
        note(f"{model}, {device}: {figures} on {IMAGES} images")
        return last

    return overfit


@pytest.mark.parametrize(
    "model",
    [name for name in models.NAMES if is_on_a_pyramid(name) and not entry_of(name).has_masks] + ["yolox-nano-e2e"],
)
def test_boxes(overfit, real_data, nano_weights, tmp_path, model):
    start = {"weights": nano_weights} if "yolox" in model else {"backbone": "resnet18"}
    assert overfit(eight_images(real_data("bccd"), tmp_path / "data", LEAST_SIDE), model, **start)["AP50"] >= 0.9


@pytest.mark.parametrize("model", [name for name in models.NAMES if entry_of(name).has_masks])
def test_masks(overfit, real_data, tmp_path, model):
    data = eight_images(real_data("nuclei"), tmp_path / "data", 0.035, most_objects=16)
    last = overfit(data, model, backbone="resnet18", size=256, batch=2, epochs=1)
    assert last["AP50"] >= 0.9
    assert last["mask_AP50"] >= 0.8
