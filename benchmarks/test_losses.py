import pytest
import torch

import fastdet
from tests.peers.yolox_loss import peer_loss, raw_outputs


@pytest.mark.parametrize(
    ("rule", "name"),
    [("center", "fastdet"), ("center", "yolox"), ("box_or_center", "fastdet"), ("box_or_center", "mmdet")],
)
def test_loss_and_backward(race, require, real_scene, device, rule, name):
    scene = real_scene.to(device)
    raw = raw_outputs(scene)

    def ours():
        reg, obj, cls = raw.split([4, 1, 80], -1)
        return torch.autograd.grad(fastdet.losses.yolox_loss(reg, cls, obj, *scene[3:], candidates=rule).total, raw)

    def theirs():
        return torch.autograd.grad(sum(losses(raw)), raw)

    if name != "fastdet":
        losses, _ = peer_loss(require, name, scene, use_l1=False)
        torch.testing.assert_close(theirs(), ours(), rtol=1e-4, atol=1e-6)
    run, target = ours if name == "fastdet" else theirs, {"yolox": 8, "mmdet": 30}.get(name)
    race("yolox_loss and backward, 8 real images", rule, name, run, device=device, target=target)
