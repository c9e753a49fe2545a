"""The oracles themselves."""

import pytest
import torch
from torch.nn.functional import binary_cross_entropy, one_hot

import fastdet
from fastdet import scenes
from fastdet.contract.simota import Problem
from fastdet.reference.assignment import each_image
from fastdet.reference.near_ties import unexplained_anchors
from fastdet.reference.simota import score_pairs


def test_the_cost_is_the_bce_over_every_class_plus_the_iou_term():
    scene = scenes.generate(images=1, size=96, classes=6, boxes=4)
    [(_, image)] = each_image(Problem(*scene, None, "xyxy", True, "box_or_center", 2.5, 10, 3.0, 2.0))
    pairs = score_pairs(image, torch.float64)
    scores = (image.pred_cls.double().sigmoid() * image.pred_obj.double().sigmoid()[:, None]).sqrt()
    targets = one_hot(image.gt_labels, 6).double()[:, None]
    bce = binary_cross_entropy(*torch.broadcast_tensors(scores, targets), reduction="none").sum(-1)
    eligible = pairs.cost.isfinite()
    assert eligible.sum() > 100
    torch.testing.assert_close(pairs.cost[eligible], (2 * bce - 3 * (pairs.iou.double() + 1e-8).log())[eligible])


@pytest.mark.parametrize("wrong", [{"iou_weight": 2.8}, {"topk": 9}, {"center_radius": 2.4}])
def test_a_slightly_wrong_rule_is_no_near_tie(wrong):
    scene = scenes.generate(images=2, size=320)
    right, other = (fastdet.reference.simota_assign(*scene, **options).gt_index for options in ({}, wrong))
    assert (right != other).any()
    assert torch.equal(unexplained_anchors(other, *scene), right != other)


@pytest.mark.parametrize(("gap", "is_near_tie"), [(1e-7, True), (1e-4, False)])
def test_only_a_gap_that_rounding_could_close_is_a_near_tie(gap, is_near_tie):
    box, anchors = torch.tensor([[0.0, 0, 16, 8]]), fastdet.anchor_grid((8, 16), strides=(8,))
    arguments = (box / 2).expand(2, 4), torch.tensor([[0], [gap]]), None, anchors, box, torch.tensor([0])
    assert not unexplained_anchors(torch.tensor([-1, 0]), *arguments).any()
    assert unexplained_anchors(torch.tensor([0, -1]), *arguments).tolist() == [not is_near_tie] * 2
