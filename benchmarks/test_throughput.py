"""Training YOLOX-s on a GPU from JPEG files, loader included, with its published augmentation at a fixed size."""

import itertools
import os
import subprocess
import time
from typing import NamedTuple

import pytest
import torch

from fastdet.data.account import Account
from fastdet.data.reading import read_split
from tests.commands import command_line, repeat_photos
from tests.peers import yolox_training
from tests.peers.frameworks import peer

TABLE = "A step of YOLOX-s, loader included"
# A short run would otherwise get a lighter recipe.
PUBLISHED = {"optimizer": "sgd", "mosaic": 1, "mixup": 1, "scale": [0.1, 2], "degrees": 10, "shear": 2}


class Load(NamedTuple):
    device: str
    batch: int
    size: int
    steps: int  # enough that batches which were made ahead count for little


@pytest.fixture
def load(device, is_rehearsal):
    if is_rehearsal:
        return Load(device, batch=2, size=64, steps=2)
    if device == "cpu":
        pytest.skip("test_an_epoch is for the CPU")
    is_large = torch.cuda.get_device_properties().total_memory > 60 * 2**30
    return Load(device, batch=64 if is_large else 16, size=640, steps=160)


def our_seconds(load, photos, folder, *flags, without_compiler=False):
    """The second epoch of the real command, with the first one's checkpoint."""
    data = repeat_photos(photos, folder / "data", train=load.steps * load.batch, val=2)
    options = {"model": "yolox-s", "epochs": 3, "final_epochs": 0, "eval_every": 3, "cache": "false", **PUBLISHED}
    options |= {"device": load.device, "batch": load.batch, "size": load.size}
    command = command_line("train", data, *flags, without_compiler=without_compiler, out=folder / "run", **options)
    ends = []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            print(line, end="")
            if line.startswith("epoch "):
                ends.append(time.perf_counter())
            if len(ends) == 2:
                process.kill()
                return (ends[1] - ends[0]) / load.steps
    pytest.fail(f"training ended with status {process.returncode} before its second epoch did")


def stock_seconds(load, photos):
    """YOLOX's own parts. Its loader gets every core, not the four that it takes by default."""
    workers, steps = min(len(os.sched_getaffinity(0)), load.steps // 2), max(load.steps // 3, 1)
    warm_up = 2 * workers  # which uses up what was loaded while cuDNN tuned itself
    samples = yolox_training.samples(
        read_split(photos).cleaned(Account()), load.size, cache=False, mosaic_scale=(0.1, 2)
    )
    order = [index % len(samples) for index in range((3 * warm_up + steps) * load.batch)]
    loader = torch.utils.data.DataLoader(
        samples, load.batch, sampler=order, num_workers=workers, pin_memory=load.device == "cuda"
    )
    step, ends = yolox_training.stepper("s", 80, load.batch, load.device), []
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for images, targets, *_ in itertools.islice(loader, warm_up + steps):
            step(*(field.to(load.device, non_blocking=True) for field in (images, targets)))  # it waits for the loss
            ends.append(time.perf_counter())
    return (ends[-1] - ends[warm_up - 1]) / steps


@pytest.mark.headline
def test_beside_yolox(note_time, require, real_data, tmp_path, load):
    peer(require, "yolox")
    peer(require, "cv2").setNumThreads(0)  # as its trainer does
    photos, row = real_data("coco_photos"), f"{load.batch} images of {load.size} px"
    note_time(TABLE, row, "fastdet", our_seconds(load, photos, tmp_path), device=load.device, target=None)
    note_time(TABLE, row, "YOLOX", stock_seconds(load, photos), device=load.device, target=3)


def test_compiled_training(note_time, real_data, is_rehearsal, tmp_path, load):
    seconds = our_seconds(load, real_data("coco_photos"), tmp_path, "--compile", without_compiler=is_rehearsal)
    row = f"{load.batch} images of {load.size} px, with --compile"
    note_time(TABLE, row, "fastdet", seconds, device=load.device, target=None)
