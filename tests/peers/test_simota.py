"""Live comparisons with YOLOX and MMDetection."""

import pytest
import torch

import fastdet
from fastdet import scenes
from tests.peers.simota import PEERS


@pytest.fixture(params=PEERS)
def peer(request, require):
    prepare, rule, installed = PEERS[request.param]
    require(installed, f"{request.param} is not installed; run scripts/install-peers")

    def compare(scene):
        run, to_gt_index = prepare(scene)
        return fastdet.simota_assign(*scene, candidates=rule), to_gt_index(run())

    return compare


def test_every_anchor_agrees_on_real_outputs(peer, real_scene):
    ours, theirs = peer(real_scene._replace(pred_cls=real_scene.pred_cls.float(), pred_obj=real_scene.pred_obj.float()))
    assert ours.num_positives.sum() > 1000
    assert torch.equal(ours.gt_index, theirs)


@pytest.mark.parametrize("trained", [True, False])
def test_every_anchor_agrees_where_no_box_borrows(peer, trained):
    # The peers round the costs of borrowed anchors to 0.008 or 0.06; large boxes have enough of their own.
    scene = scenes.generate(images=3, size=320, classes=7, boxes=12, trained=trained)
    ours, theirs = peer(scene._replace(gt_boxes=scene.gt_boxes + torch.tensor([-14, -14, 14, 14])))
    assert ours.num_positives.min() >= 10
    assert torch.equal(ours.gt_index, theirs)
