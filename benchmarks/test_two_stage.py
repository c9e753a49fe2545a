"""The two-stage detectors beside MMDetection's, from the same weights."""

import dataclasses

import pytest
import torch

from benchmarks.test_train import published
from fastdet import engine
from fastdet.data.batches import Batch
from fastdet.data.memory import ANY_SIZE, keep_freed_memory
from fastdet.engine.learner import Learner
from tests import batches
from tests.peers.frameworks import peer
from tests.peers.one_stage import samples
from tests.peers.two_stage import CONFIGS, MaskedBatch, TwoStage, named_losses, sample_alike

SIZE = 512


@pytest.fixture
def pair(require, real_data, tmp_path, device, name):
    peer(require, "mmdet")
    keep_freed_memory(ANY_SIZE)  # as our trainer does, and here for both
    batch = batches.coco_mosaics(real_data("coco_photos"), 2, SIZE)
    batch = batch._replace(boxes=[boxes + torch.rand_like(boxes) / 4 for boxes in batch.boxes]).to(device)  # no ties
    corner = batches.Batch(batch.images[:1, :, :128, :128], [batch.boxes[0] / 4], batch.labels[:1])
    theirs = TwoStage(name, 80, MaskedBatch.of(corner))
    ours = engine.load(path := theirs.save(tmp_path / "weights.pth")).to(device).train()
    path.unlink()
    return ours, theirs, MaskedBatch.of(batch)


def assert_alike(fast, stock, device):
    """They are timed with their own random samples, but compared on the same ones."""
    with pytest.MonkeyPatch.context() as patch:
        sample_alike(patch)
        torch.testing.assert_close(fast(), stock(), rtol=1e-4 if device == "cpu" else 5e-2, atol=1e-7)  # cuDNN's TF32


@pytest.mark.parametrize("name", ["faster-rcnn", "htc"])  # the others propose as one of these does
def test_proposals_and_labelling(pair, race_together, device, name):
    """From the proposal network's outputs to its losses and the first stage's sampled RoIs."""
    ours, theirs, batch = pair
    head, second, targets, truth = theirs.model.rpn_head, theirs.model.roi_head, batch.ours()[1], samples(batch)
    assigner, sampler = (own[0] if name == "htc" else own for own in (second.bbox_assigner, second.bbox_sampler))
    objects, metas = [own.gt_instances for own in truth], [own.metainfo for own in truth]
    classless = [type(own)(bboxes=own.bboxes, labels=own.labels * 0) for own in objects]
    with torch.no_grad():
        rows, maps = ours.rpn(ours(batch.images)), head(theirs.model.extract_feat(theirs.inputs(batch)["inputs"]))

    def fast():
        truth, proposals, losses = ours.learn_proposals(*rows, (SIZE, SIZE), targets)
        return losses, (ours.sample(proposals, truth, 0).gt_index >= 0).sum(1).tolist()

    def stock():
        losses, counts = head.loss_by_feat(*maps, classless, metas), []
        every = head.predict_by_feat(*maps, batch_img_metas=metas, cfg=theirs.model.train_cfg.rpn_proposal)
        for proposals, own in zip(every, objects, strict=True):
            proposals.priors = proposals.pop("bboxes")
            counts.append(len(sampler.sample(assigner.assign(proposals, own), proposals, own).pos_inds))
        return named_losses(losses), counts

    assert_alike(fast, stock, device)
    runs = {"fastdet": fast, "mmdet": stock}
    race_together(f"Proposals and labelling, 2 images of {SIZE} px", name, runs, device=device, target=5)


@pytest.mark.parametrize("name", CONFIGS)
def test_training_step(pair, race_together, device, name):
    """In float32 and at a rate of 0, so that every round has the same weights."""
    ours, theirs, batch = pair
    recipe = dataclasses.replace(published(precision="float32"), freeze=2, clip=35.0, ema=0.0)
    learner, (images, targets, masks) = Learner(ours, recipe, torch.device(device)), batch.ours()
    frames = images.new_tensor([0, 0, SIZE, SIZE]).expand_as(targets.boxes)
    whole = Batch(images.byte().contiguous(memory_format=torch.channels_last), *targets, masks._replace(frames=frames))
    optimizer = torch.optim.SGD([weight for weight in theirs.model.parameters() if weight.requires_grad], 0, 0.9)

    def fast():
        return sum(learner.step([whole], 0, 1).values())

    def stock():
        optimizer.zero_grad()
        (total := sum(theirs.losses(batch).values())).backward()
        optimizer.step()
        return total.detach()

    assert_alike(fast, stock, device)
    runs, target = {"fastdet": fast, "mmdet": stock}, 1.3 if device == "cpu" else None
    race_together(f"A step with ResNet-50, 2 images of {SIZE} px", name, runs, device=device, target=target)
