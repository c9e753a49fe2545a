"""Live comparisons with the losses of YOLOX and MMDetection."""

import pytest
import torch

import fastdet
from tests.peers.yolox_loss import LOSSES, peer_loss, raw_outputs


@pytest.mark.parametrize("use_l1", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_gradients_agree_on_real_outputs(require, real_scene, name, use_l1):
    scene = real_scene._replace(gt_labels=real_scene.gt_labels.index_fill(0, torch.tensor([0, 2, 4]), -1))
    run, rule = peer_loss(require, name, scene, use_l1)
    raw = raw_outputs(scene)
    theirs = run(raw)
    ours = fastdet.losses.yolox_loss(
        raw[..., :4], raw[..., 5:], raw[..., 4], *scene[3:], candidates=rule, use_l1=use_l1
    )
    with torch.no_grad():
        assert [float(part) for part in ours[1:5]] == pytest.approx([float(part) for part in theirs], rel=1e-5)
    torch.testing.assert_close(
        torch.autograd.grad(ours.total, raw), torch.autograd.grad(sum(theirs), raw), rtol=1e-4, atol=1e-6
    )
