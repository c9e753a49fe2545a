"""Each model learns eight real images by heart, through `train`. On one core each takes about three minutes."""

import json

import numpy as np
import pytest

from fastdet import engine, models
from fastdet.data.reading import read_split
from fastdet.models.catalogue import is_on_a_pyramid

IMAGES, COPIES, EPOCHS, BATCH = 8, 50, 2, 4  # 200 steps
SIZE, LEAST_SIDE = (128, 160), 64  # the latter in the images' own 640 pixels; it makes two cells of the finest level


def eight_images(bccd, folder):
    """The first whose objects are all large enough for so small a size."""
    dataset = read_split(bccd, "train").cleaned([])
    objects, paths = dataset.objects, dataset.image_paths()
    chosen = np.setdiff1d(objects.image, objects.image[objects.boxes[:, 2:].min(1) < LEAST_SIDE])[:IMAGES]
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
                content["annotations"].append(box | {"id": len(content["annotations"]) + 1, "image_id": number})
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("model", [*filter(is_on_a_pyramid, models.NAMES), "yolox-nano-e2e"])
def test_overfitting(note, real_data, nano_weights, device, tmp_path, pytestconfig, model):
    if not pytestconfig.getoption("learning"):
        pytest.skip("pass --learning")
    start = {"weights": nano_weights} if "yolox" in model else {"backbone": "resnet18"}
    settings = {"epochs": EPOCHS, "batch": BATCH, "size": SIZE, "mosaic": 0, "hsv": 0, "flip": 0, "device": device}
    run = engine.train(
        eight_images(real_data("bccd"), tmp_path / "data"), model=model, out=tmp_path / "run", **start, **settings
    )
    note(f"{model}, {device}: AP50 {run.history[-1]['AP50']:.3f}, AP {run.history[-1]['AP']:.3f} on {IMAGES} images")
    assert run.history[-1]["AP50"] >= 0.9
