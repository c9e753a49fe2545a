import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdet
from fastdet import reference, scenes
from tests.inputs import SEEDS, assert_identical

RULES = ["box_or_center", "center"]


@given(SEEDS, st.sampled_from(RULES), st.sampled_from([3, 10, 40]), st.sampled_from([0.4, 2.5]))
def test_exact_ties_go_to_the_lower_index(backend, seed, rule, topk, radius):
    # A few distinct boxes and one score: costs are either equal or far apart, so nothing is a near-tie.
    torch.manual_seed(seed)
    anchors = fastdet.anchor_grid((96, 128))
    low = torch.randint(3, (6, 2)) * 24.0
    palette = torch.cat([low, low + torch.randint(1, 4, (6, 2)) * 24], dim=1)
    pred_boxes, gt_boxes = palette[torch.randint(6, (len(anchors),))], palette[torch.randint(6, (5,))]
    arguments = pred_boxes, torch.full((len(anchors), 2), 0.5), None, anchors, gt_boxes, torch.randint(2, (5,))
    options = {"from_logits": False, "candidates": rule, "topk": topk, "center_radius": radius}
    assert_identical(
        backend(fastdet.simota_assign, *arguments, **options), reference.simota_assign(*arguments, **options)
    )


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_real_outputs_give_the_peers_assignment(backend, head_outputs, real_scene, rule):
    result = backend(fastdet.simota_assign, *real_scene, candidates=rule)
    assert_identical(result.gt_index, torch.from_numpy(np.load(head_outputs)[f"expected_{rule}"]).long())
    assert_identical(result, reference.simota_assign(*real_scene, candidates=rule))


def test_centres_may_come_as_a_list(backend):
    scene = scenes.generate(images=2, size=96, boxes=4)
    centers = scene.gt_boxes[..., :2] + 3
    listed = backend(fastdet.simota_assign, *scene[:4], *map(list, scene[4:]), gt_centers=list(centers))
    assert_identical(listed, reference.simota_assign(*scene, gt_centers=centers))


def test_very_low_logits_still_rank(backend):
    # sigmoid(-110) is 0 in float32, which would tie these anchors at the cap of the BCE.
    box, anchors = torch.tensor([[0.0, 0, 16, 8]]), fastdet.anchor_grid((8, 16), strides=(8,))
    logits, pred_boxes = torch.tensor([[-120.0], [-110]]), torch.tensor([[0.0, 0, 4, 4]] * 2)
    result = backend(fastdet.simota_assign, pred_boxes, logits, torch.zeros(2), anchors, box, torch.tensor([0]))
    assert result.gt_index.tolist() == [-1, 0]


@pytest.mark.slow
def test_offsets_past_32_bits(backend):
    scene = scenes.generate(images=2, size=64, classes=3, boxes=3)
    expected = backend(fastdet.simota_assign, *scene._replace(pred_cls=scene.pred_cls.half()))
    torch._C._set_deterministic_algorithms(False)  # so that the 4 GiB between the images are never touched
    far_apart = torch.empty_strided(scene.pred_cls.shape, (2**31 + 8, 3, 1), dtype=torch.half, device=backend.device)
    result = fastdet.simota_assign(*scene.to(backend.device)._replace(pred_cls=far_apart.copy_(scene.pred_cls)))
    assert_identical(result.gt_index.cpu(), expected.gt_index)
