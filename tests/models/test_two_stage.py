"""The two-stage detectors beside MMDetection's, through its checkpoints."""

import pytest
import torch

from fastdet import engine
from fastdet.data.found_mask import Mask
from tests import batches
from tests.peers.frameworks import peer
from tests.peers.two_stage import CONFIGS, MaskedBatch, TwoStage, sample_alike

NAMES = "RBC", "WBC", "Platelets"
HEIGHT, WIDTH, ROIS, DETECTIONS = 160, 192, 48, 12


@pytest.fixture
def batch(require, real_data):
    """Not square, with boxes for two levels, and an image without any."""
    peer(require, "mmdet")
    (real,) = batches.bccd(real_data("bccd"), 1, size=WIDTH)
    boxes = torch.cat([real.boxes[0][:6].clamp(max=157.3), torch.tensor([[3.3, 2.1, 189.2, 150.7]])])
    boxes += torch.rand_like(boxes) / 4  # MMDetection breaks ties between anchors in no fixed order
    labels = torch.cat([real.labels[0][:6], torch.tensor([2])])
    has_area = (boxes[:, 2:] - boxes[:, :2]).amin(1) > 1
    return MaskedBatch.of(
        real._replace(
            images=real.images[:, :, :HEIGHT],
            boxes=[boxes[has_area], boxes[:0]],
            labels=[labels[has_area], labels[:0]],
        )
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_losses_gradients_boxes_and_masks_are_the_originals(batch, tmp_path, monkeypatch, name):
    theirs = TwoStage(name, 3, batch, depth=18, rois=ROIS)  # the benchmarks compare them on all 512
    ours = engine.load(theirs.save(tmp_path / "epoch_12.pth", NAMES))
    (tmp_path / "epoch_12.pth").unlink()
    assert (ours.description.model, ours.description.class_names) == (name, NAMES)
    monkeypatch.setattr("fastdet.losses.sampling.ROIS", ROIS)
    monkeypatch.setattr("fastdet.losses.sampling.POSITIVE_ROIS", ROIS // 4)
    monkeypatch.setattr("fastdet.models.rcnn.PREDICTED_PROPOSALS", 1000 // 10)
    theirs.model.rpn_head.test_cfg.update(nms_pre=1000 // 10, max_per_img=1000 // 10)
    theirs.model.roi_head.test_cfg.max_per_img = DETECTIONS
    if name == "htc":
        theirs.average_htcs_masks()

    found = ours.predict(batch.images, max_detections=DETECTIONS)
    for image, (own, expected) in enumerate(zip(found.unpadded(), theirs.detect(batch), strict=True)):
        assert len(expected) == DETECTIONS
        torch.testing.assert_close(own[1:3], (expected.scores, expected.labels), rtol=0, atol=1e-4)
        boxes = expected.bboxes.clamp(min=0).minimum(torch.tensor([WIDTH, HEIGHT] * 2))  # it leaves the grid's uncut
        torch.testing.assert_close(own.boxes, boxes, rtol=1e-4, atol=1e-2)
        if "masks" in expected:
            pairs = zip(found.masks[image].numpy(), own.boxes.tolist(), strict=True)
            masks = torch.stack([torch.from_numpy(Mask(*pair, WIDTH, HEIGHT).array()) for pair in pairs])
            assert (masks != expected.masks).sum() <= 1e-4 * expected.masks.sum() + 1 < expected.masks.sum()

    sample_alike(monkeypatch)
    losses, expected = ours.train().loss(*batch.ours()), theirs.losses(batch)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-7)
    (sum(losses.values()) + sum(expected.values())).backward()
    assert max(theirs.gradient_errors(ours)) < 1e-2  # in float32, rounding flips a ReLU here and there
