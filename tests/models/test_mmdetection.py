"""The one-stage family beside MMDetection's, through its checkpoints."""

import pytest
import torch

from fastdet import engine, models
from tests import batches
from tests.inputs import in_order_of
from tests.peers.frameworks import peer
from tests.peers.one_stage import CONFIGS, OneStage

NAMES = "RBC", "WBC", "Platelets"


@pytest.fixture
def batch(require, real_data):
    """Not square, with boxes for every level, and an image without any."""
    peer(require, "mmdet")
    (real,) = batches.bccd(real_data("bccd"), 1, size=192)
    boxes = torch.cat(
        [real.boxes[0].clamp(max=157.3), torch.tensor([[3.3, 2.1, 189.2, 150.7], [100.2, 1.1, 106.9, 5.3]])]
    )
    boxes += torch.rand_like(boxes) / 4  # MMDetection breaks ties between anchors in no fixed order
    labels = torch.cat([real.labels[0], torch.tensor([1, 2])])
    has_area = (boxes[:, 2:] - boxes[:, :2]).amin(1) > 1
    return batches.Batch(real.images[:, :, :160], [boxes[has_area], boxes[:0]], [labels[has_area], labels[:0]])


@pytest.mark.parametrize("name", CONFIGS)
def test_losses_gradients_and_detections_are_the_originals(batch, tmp_path, name):
    theirs = OneStage(name, 3, batch, depth=50 if name == "fcos" else 18)  # only bottlenecks have a Caffe style
    ours = engine.load(theirs.save(tmp_path / "epoch_12.pth", NAMES))
    (tmp_path / "epoch_12.pth").unlink()
    assert (ours.description.model, ours.description.class_names) == (name.partition(",")[0], NAMES)

    # Its threshold is on the class score alone, so under 0.05 it keeps some that centre-ness has lowered.
    found = ours.predict(batch.images, score_threshold=0.05, max_detections=100).unpadded()
    for own, expected in zip(found, theirs.detect(batch), strict=True):
        expected = expected[expected.scores >= 0.05]
        assert len(expected) >= 10
        torch.testing.assert_close(own.scores, expected.scores, rtol=0, atol=1e-4)
        expected = expected[
            in_order_of(
                torch.column_stack(own[:3]), torch.column_stack([expected.bboxes, expected.scores, expected.labels])
            )
        ]
        torch.testing.assert_close(own[1:3], (expected.scores, expected.labels), rtol=0, atol=1e-4)
        torch.testing.assert_close(own.boxes, expected.bboxes, rtol=1e-4, atol=1e-2)

    # In float32, rounding flips a ReLU here and there, which changes a gradient by more than this.
    ours.train().double(), theirs.model.double()
    theirs.model.bbox_head.register_forward_hook(lambda *call: tuple([x.float() for x in own] for own in call[2]))
    for _ in range(2 if name == "ghm" else 1):  # its second step has momentum
        losses, expected = ours.loss(batch.images, models.Targets(*batch[1:])), theirs.losses(batch)
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    (sum(losses.values()) + sum(expected.values())).backward()
    assert max(theirs.gradient_errors(ours)) < 1e-4
