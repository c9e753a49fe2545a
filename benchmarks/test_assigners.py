"""Each assigner called directly, through its framework's patch, and stock."""

import contextlib

import pytest
import torch

import fastdet
from fastdet import scenes
from tests import assigners, awkward
from tests.inputs import in_float32
from tests.peers import simota
from tests.peers.assigners import PEERS
from tests.peers.frameworks import peer

PATCHED = {**PEERS, "simota_assign": ("mmdet", simota.mmdet)}
GENERATED = {
    "1 image, 320 px, 3 classes, 5 boxes": {"images": 1, "size": 320, "classes": 3, "boxes": 5},
    "8 images, untrained": {"trained": False},
    "2 images, 1 class, 400 boxes": {"images": 2, "classes": 1, "boxes": 400},
    "1 image, 1,280 px, 100 boxes": {"images": 1, "size": 1280, "boxes": 100},
}


def direct(name, scene):
    arguments, options = assigners.call_on(name, scene)
    return lambda: getattr(fastdet, name)(*arguments, **options)


def compete(race, require, table, row, name, scene, contender, device, target):
    ours = direct(name, scene)
    if contender == "fastdet":
        return race(table, row, contender, ours, device=device)
    framework, prepare = PATCHED[name]
    peer(require, framework)
    run, to_gt_index = prepare(scene)
    with fastdet.patch(framework) if contender == "fastdet, patched in" else contextlib.nullcontext():
        expected = ours()
        # tests/peers/ accounts for these: ties, and anchors that learn nothing.
        assert (to_gt_index(run()) != expected.gt_index).sum() <= 0.03 * expected.foreground.sum()
        race(table, row, contender, run, device=device, target=target)


CONTENDERS = ["fastdet", "fastdet, patched in", "stock"]


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("name", PATCHED)
def test_real_outputs(race, require, real_scene, device, name, contender):
    scene = in_float32(real_scene).to(device)
    compete(race, require, "Assigners, 8 real images", name, name, scene, contender, device, (20, 10))


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("size", GENERATED)
@pytest.mark.parametrize("name", PEERS)
def test_other_sizes(race, require, device, name, size, contender):
    compete(race, require, name, size, name, scenes.generate(**GENERATED[size]).to(device), contender, device, (2, 2))


@pytest.mark.parametrize("reshape", [None, *awkward.ALL, "ten times"])
@pytest.mark.parametrize("name", PEERS)
def test_awkward_inputs(race, check_memory, device, name, reshape):
    scene = scenes.generate(
        **({"images": 8, "size": 2048, "boxes": 300, "classes": 8} if reshape == "ten times" else {})
    )
    row = {None: "ordinary", "ten times": "ten times the anchors and boxes"}.get(reshape) or reshape.__name__.replace(
        "_", " "
    )
    run = direct(name, (reshape(scene) if callable(reshape) else scene).to(device))
    race("Assigners on awkward inputs, 8 images", row, f"fastdet.{name}", run, device=device)
    if not callable(reshape):
        check_memory(f"{name}, {row}", run, device, 80 if reshape else 8)


@pytest.mark.parametrize("contender", ["fastdet", "stock"])
def test_retinanets_anchors(race, require, device, contender):
    peer(require, "mmdet")
    from mmdet.models.task_modules import AnchorGenerator

    strides = [8, 16, 32, 64, 128]
    generator = AnchorGenerator(strides, [0.5, 1, 2], octave_base_scale=4, scales_per_octave=3)
    priors = torch.cat(generator.grid_priors([(-(-800 // s), -(-1344 // s)) for s in strides], device=device))
    scene = scenes.generate(images=2, size=800, classes=1).to(device)
    options = {"pos_iou_thr": 0.5, "neg_iou_thr": 0.4}
    theirs, to_gt_index = simota.mmdet_assigner(scene, "MaxIoUAssigner", options, lambda _: {"priors": priors})

    def ours():
        return fastdet.max_iou_assign(priors, *scene[4:])

    assert torch.equal(ours().gt_index, to_gt_index(theirs()))
    run = ours if contender == "fastdet" else theirs
    race("max_iou_assign", "2 images, RetinaNet's 201,600 anchors", contender, run, device=device, target=(2, 2))
