import contextlib

import pytest
import torch

import fastdet
from tests.peers.yolox_loss import mmdet_levels, peer_loss, raw_outputs, yolox_decoded


@pytest.mark.parametrize("contender", ["fastdet", "fastdet, patched in", "stock"])
@pytest.mark.parametrize(("name", "rule", "target"), [("yolox", "center", 8), ("mmdet", "box_or_center", 30)])
def test_loss_and_backward(race, require, real_scene, device, name, rule, target, contender):
    scene = real_scene.to(device)
    raw = raw_outputs(scene)

    parts = raw.split([4, 1, 80], -1)

    def ours(inputs):
        reg, obj, cls = inputs
        return [fastdet.losses.yolox_loss(reg, cls, obj, *scene[3:], candidates=rule).total]

    losses, inputs = ours, parts
    if contender != "fastdet":
        losses, _ = peer_loss(require, name, scene, use_l1=False)
        inputs = yolox_decoded(scene, raw)[:1] if name == "yolox" else mmdet_levels(scene, raw)
    with fastdet.patch(name) if contender == "fastdet, patched in" else contextlib.nullcontext():
        gradients = (torch.autograd.grad(sum(total), raw, retain_graph=True) for total in (losses(inputs), ours(parts)))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-6)
        leaves = [part.detach().contiguous().requires_grad_() for part in inputs]  # as each one's head gives them

        def run():
            return torch.autograd.grad(sum(losses(leaves)), leaves)

        race("YOLOX's loss and backward, 8 real images", name, contender, run, device=device, target=(target, target))
