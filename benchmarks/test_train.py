"""fastdet's training beside YOLOX's own pipeline."""

import functools
import itertools
import json
import shutil
import subprocess
import sys
import time

import cv2
import pytest
import torch

from fastdet import models
from fastdet.data.account import Account
from fastdet.data.batches import Batch, Sources, make_batch
from fastdet.data.reading import read_for_training, read_split
from fastdet.engine.learner import Learner, fastest_precision
from fastdet.engine.recipe import choose_recipe
from tests.peers import yolox_training
from tests.peers.frameworks import peer

SAMPLES = 64


def published(device="cpu", **given):
    defaults = {"size": 640, "precision": fastest_precision(torch.device(device)), "multi_scale": (1, 1)}
    return choose_recipe(given, defaults, images=118_000, val_images=5000, is_fine_tuning=False, ranks=1)


def our_batches(dataset, batch, cache):
    sources, recipe = Sources(dataset, (640, 640), cache=cache), published(batch=batch)
    requests = (request for epoch in itertools.count() for request in recipe.requests(epoch % 200, sources.count, 0, 1))
    return (make_batch(sources.__getitem__, sources.count, 114, request) for request in requests)


@pytest.mark.parametrize("contender", ["fastdet", "YOLOX"])
@pytest.mark.parametrize("cache", [False, True])
def test_mosaic_and_mixup(race, require, real_data, pytestconfig, cache, contender):
    peer(require, "cv2").setNumThreads(pytestconfig.getoption("threads"))
    peer(require, "yolox")
    dataset = read_split(real_data("coco_photos")).cleaned(Account())
    if contender == "fastdet":
        boxes = (int((batch.labels >= 0).sum()) for batch in our_batches(dataset, 1, cache))
    else:
        theirs = yolox_training.samples(dataset, 640, cache=cache, mosaic_scale=(0.1, 2))
        boxes = (int(theirs[index % len(theirs)][1].any(1).sum()) for index in itertools.count())

    def run():
        return sum(itertools.islice(boxes, SAMPLES))

    assert 9 < (run() + run()) / (2 * SAMPLES) < 18  # they are random, so compare how many boxes they hold
    race(
        f"{SAMPLES} samples of 640 px with Mosaic and MixUp",
        "from memory" if cache else "from JPEG",
        contender,
        run,
        target=4 if cache else 2,
    )


@pytest.mark.parametrize("contender", ["fastdet", "YOLOX"])
def test_training_step_of_yolox_s(race, require, real_data, device, contender):
    """On batches that are ready, in pinned memory. Images a second are 32 over this time."""
    if device == "cpu":
        pytest.skip("test_an_epoch is for the CPU")
    peer(require, "yolox")
    dataset = read_split(real_data("coco_photos")).cleaned(Account())
    if contender == "fastdet":
        batch, recipe = next(our_batches(dataset, 32, True)), published(device, batch=32)
        batch = Batch(*(field.pin_memory() for field in batch[:3]))
        run = functools.partial(
            Learner(models.build("yolox-s"), recipe, torch.device(device)).step, [batch], recipe.lr / 100, 1
        )
    else:
        samples = yolox_training.samples(dataset, 640, cache=True, mosaic_scale=(0.1, 2))
        batch = torch.utils.data.default_collate([samples[index % len(samples)][:2] for index in range(32)])
        step, batch = yolox_training.stepper("s", 80, 32, device), [field.pin_memory() for field in batch]

        def run():
            return step(*(field.to(device, non_blocking=True) for field in batch))

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        run()
        race("A step of YOLOX-s", "32 images of 640 px", contender, run, device=device, target=2)


THEIR_EPOCHS = """
import sys, time, torch
from fastdet.data.reading import read_for_training
from tests.peers import yolox_training
dataset = read_for_training(sys.argv[1])[0]
samples = yolox_training.samples(dataset, 416, cache=False, mosaic_prob=0.5, enable_mixup=False)
step = yolox_training.stepper("nano", 3, 8, "cpu")
loader = torch.utils.data.DataLoader(samples, 8, shuffle=True, num_workers=int(sys.argv[3]), persistent_workers=True)
for _ in range(2):
    start = time.perf_counter()
    for images, targets, *_ in loader:
        step(images, targets)
print(time.perf_counter() - start)
"""
OUR_EPOCHS = """
import sys, fastdet
fastdet.engine.keep_freed_memory()  # as the command does
print(fastdet.engine.train(sys.argv[1], weights=sys.argv[4], out=sys.argv[2], epochs=3, batch=8).history[1]["seconds"])
"""


@pytest.mark.parametrize("contender", ["fastdet", "YOLOX"])
def test_an_epoch(note_time, require, real_data, nano_weights, pytestconfig, tmp_path, contender):
    """The second of a run, each in a process of its own, since training tunes the allocator."""
    peer(require, "yolox")
    threads = pytestconfig.getoption("threads")
    code = f"import torch; torch.set_num_threads({threads})" + (OUR_EPOCHS if contender == "fastdet" else THEIR_EPOCHS)
    output = subprocess.check_output([sys.executable, "-c", code, real_data("bccd"), tmp_path, "1", nano_weights])
    note_time("An epoch of YOLOX-Nano", "BCCD, 416 px, batch 8", contender, float(output), target=2)


def cocos_size(folder, photo, kind, share=1):
    """118,000 links to a few images, with 860,000 boxes; in COCO's format each has a polygon of 24 points.

    As in COCO, about 5,000 of them are the validation split.
    """
    count, boxes = round(118_000 * share), round(860_000 * share)
    folder.mkdir(exist_ok=True)
    polygon = [[round(17.31 * point % 400, 2) for point in range(48)]]
    splits = ["val" if image % 24 == 0 else "train" for image in range(count)]
    for name in "images/train", "images/val", *(["labels/train", "labels/val"] if kind == "YOLO" else ["annotations"]):
        (folder / name).mkdir(parents=True)
    for image, split in enumerate(splits):
        path = folder / "images" / split / f"{image:012d}.jpg"
        if image % 50_000 == 0:
            original = shutil.copy(photo, path)
        else:
            path.hardlink_to(original)
        if kind == "YOLO":
            (folder / "labels" / split / f"{path.stem}.txt").write_text(
                "3 0.512345 0.412345 0.212345 0.112345\n" * (7 + (image < boxes - 7 * count))
            )
    for split in ("train", "val") if kind == "COCO" else ():
        item = {
            "category_id": 1,
            "bbox": [10.5, 20.25, 100.75, 50.5],
            "area": 900.5,
            "iscrowd": 0,
            "segmentation": polygon,
        }
        content = {
            "images": [
                {"id": image, "file_name": f"{image:012d}.jpg", "width": 640, "height": 427}
                for image in range(count)
                if splits[image] == split
            ],
            "annotations": [
                item | {"id": id_, "image_id": id_ % count} for id_ in range(boxes) if splits[id_ % count] == split
            ],
            "categories": [{"id": 1, "name": "thing"}],
        }
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))


@pytest.mark.parametrize("kind", ["COCO", "YOLO"])
def test_starting_on_a_set_of_cocos_size(note_time, real_data, tmp_path, kind):
    cocos_size(tmp_path, real_data("coco_photos/images/000000397133.jpg"), kind)
    start = time.perf_counter()
    train, validation, _ = read_for_training(tmp_path)
    sources = Sources(train, (640, 640), cache=False)
    note_time(
        "From the labels to the first batch",
        f"118,000 images, {kind}",
        "fastdet",
        time.perf_counter() - start,
        target=None,
    )
    assert len(sources.rows) + len(validation.objects.label) == 860_000
    shutil.rmtree(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_share_the_labels(note, real_data, pytestconfig, tmp_path):
    """A worker is to need no more for a set of COCO's size than for a hundredth of it."""
    photo = cv2.imread(str(real_data("coco_photos/images/000000397133.jpg")))
    cv2.imwrite(
        small := str(tmp_path / "small.jpg"), cv2.resize(photo, (64, 43))
    )  # so that many samples take little time
    for name, share in ("few", 0.01), ("all", 1):
        cocos_size(tmp_path / name, small, "COCO", share)

    def mebibytes(name, *options):
        command = [sys.executable, "-m", "benchmarks.worker_memory", tmp_path / name, *options]
        found = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath))
        return found["labels"] / 2**20, [size / 2**20 for size in found["workers"]]

    for options in ["fork"], ["spawn"], ["fork", "--copied"]:
        (_, few), (labels, workers) = (mebibytes(name, *options) for name in ("few", "all"))
        note(
            f"A worker's private memory, {' '.join(options)}: {max(workers):.0f} MiB at COCO's size, "
            f"whose labels take {labels:.0f} MiB; {max(few):.0f} MiB at a hundredth of it"
        )
        assert [size - max(few) > labels / 2 for size in workers] == ["--copied" in options] * 2
    shutil.rmtree(tmp_path)
