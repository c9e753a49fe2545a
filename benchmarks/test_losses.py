import contextlib

import pytest
import torch

import fastdet
from tests.peers.yolox_loss import peer_loss, raw_outputs


@pytest.mark.parametrize("contender", ["fastdet", "fastdet, patched in", "stock"])
@pytest.mark.parametrize(("name", "rule", "target"), [("yolox", "center", 8), ("mmdet", "box_or_center", 30)])
def test_loss_and_backward(race, require, real_scene, device, name, rule, target, contender):
    scene = real_scene.to(device)
    raw = raw_outputs(scene)

    def ours():
        reg, obj, cls = raw.split([4, 1, 80], -1)
        return torch.autograd.grad(fastdet.losses.yolox_loss(reg, cls, obj, *scene[3:], candidates=rule).total, raw)

    def theirs():
        return torch.autograd.grad(sum(losses(raw)), raw)

    if contender != "fastdet":
        losses, _ = peer_loss(require, name, scene, use_l1=False)
    with fastdet.patch(name) if contender == "fastdet, patched in" else contextlib.nullcontext():
        run = ours if contender == "fastdet" else theirs
        torch.testing.assert_close(run(), ours(), rtol=1e-4, atol=1e-6)
        race("YOLOX's loss and backward, 8 real images", name, contender, run, device=device, target=(target, target))
