"""Live comparisons with torchvision, OpenCV, YOLOX and Ultralytics."""

import pytest
import torch

import fastdet
from tests import box_sets
from tests.peers import nms as peers


@pytest.mark.parametrize("make", box_sets.ALL)
def test_nms_agrees_with_torchvision(require, make):
    boxes, scores = make(20_000), torch.randperm(20_000).float()
    assert torch.equal(fastdet.nms(boxes, scores, 0.5), peers.torchvision(require, boxes, scores, 0.5)())


def test_batched_nms_agrees_with_torchvisions_nms_in_each_class(require):
    boxes, scores, idxs = box_sets.scattered(20_000) - 500, torch.randperm(20_000).float(), torch.randint(7, (20_000,))
    classes = [(idxs == label).nonzero().flatten() for label in range(7)]
    kept = torch.cat([rows[peers.torchvision(require, boxes[rows], scores[rows], 0.25)()] for rows in classes])
    assert torch.equal(fastdet.batched_nms(boxes, scores, idxs, 0.25), kept[scores[kept].argsort(descending=True)])


@pytest.mark.parametrize("method", ["gaussian", "linear"])
def test_soft_nms_agrees_with_opencv(require, method):
    boxes, scores = box_sets.clustered(500).round(), torch.rand(500)
    their_scores, their_kept = peers.opencv_soft(require, boxes, scores, method)()
    kept, new_scores = fastdet.soft_nms(boxes, scores, method=method)
    assert kept.tolist() == their_kept.tolist()
    torch.testing.assert_close(new_scores, torch.from_numpy(their_scores))


@pytest.mark.parametrize("threshold", [0.001, 0.25])
def test_postprocess_agrees_with_yolox(require, real_scene, threshold):
    x = peers.yolox_outputs(real_scene)
    options = {"from_logits": False, "score_threshold": threshold, "max_detections": None, "box_format": "cxcywh"}
    found = fastdet.postprocess(x[..., :4], x[..., 5:], x[..., 4], **options)
    for ours, theirs in zip(found.unpadded(), peers.yolox(require, real_scene, threshold)(), strict=True):
        assert_same_rows(ours, theirs[:, :4], theirs[:, 4] * theirs[:, 5], theirs[:, 6])


@pytest.mark.parametrize(("threshold", "agnostic"), [(0.001, True), (0.25, False)])
def test_postprocess_agrees_with_ultralytics(require, real_scene, threshold, agnostic):
    # Its class offsets round the coordinates, which at 0.001 tips two pairs over the IoU threshold.
    x = peers.ultralytics_outputs(real_scene).mT
    options = {"from_logits": False, "score_threshold": threshold, "class_agnostic": agnostic, "box_format": "cxcywh"}
    found = fastdet.postprocess(x[..., :4], x[..., 4:], **options)
    for ours, theirs in zip(
        found.unpadded(), peers.ultralytics(require, real_scene, threshold, agnostic)(), strict=True
    ):
        assert_same_rows(ours, theirs[:, :4], theirs[:, 4], theirs[:, 5])


def assert_same_rows(ours, boxes, scores, labels):
    """In any order among equal scores."""
    assert torch.equal(ours.scores, scores)
    assert set(map(tuple, torch.column_stack(ours[:3]).tolist())) == set(
        map(tuple, torch.column_stack([boxes, scores, labels]).tolist())
    )
