"""The two-stage detectors beside MMDetection's, from the same weights."""

import functools
import json
import tracemalloc

import numpy as np
import pytest
import torch

from benchmarks.beside_mmdet import SIZE, mosaics, training_steps, twin_of
from benchmarks.measure import peak_bytes
from fastdet import engine
from fastdet.data.batches import Batch, Request, Sources, make_batch
from fastdet.data.reading import read_split
from tests import batches
from tests.data.test_augmentation import PLAIN
from tests.peers.frameworks import peer
from tests.peers.one_stage import samples
from tests.peers.two_stage import CONFIGS, MaskedBatch, TwoStage, named_losses, sample_alike


@pytest.fixture
def pair(require, real_data, tmp_path, device, name):
    peer(require, "mmdet")
    batch = mosaics(real_data, device)
    corner = batches.Batch(batch.images[:1, :, :128, :128], [batch.boxes[0] / 4], batch.labels[:1])
    theirs = TwoStage(name, 80, MaskedBatch.of(corner))
    return twin_of(theirs, tmp_path, device), theirs, MaskedBatch.of(batch)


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
    ours, theirs, batch = pair
    images, targets, masks = batch.ours()
    frames = images.new_tensor([0, 0, SIZE, SIZE]).expand_as(targets.boxes)
    runs = training_steps(ours, Batch(images, *targets, masks._replace(frames=frames)), theirs, batch, device)
    assert_alike(*runs.values(), device)
    race_together(
        f"A two-stage step, 2 images of {SIZE} px", name, runs, device=device, target=1.3 if device == "cpu" else None
    )


def test_memory_on_crowded_images(note, real_data, tmp_path):
    """Through `train` and `predict`. Whole masks would take a byte for each object and pixel."""
    dataset = read_split(data := real_data("nuclei/annotations/instances_crowded.json"))
    fullest = int(np.bincount(dataset.objects.image).argmax())
    for size in 640, 2048:
        request = Request((0,), range(1), [fullest], (size, size), PLAIN)
        sources = Sources(dataset, (size, size), cache=False, masks=True)
        tracemalloc.start()
        objects = make_batch(sources.__getitem__, sources.count, 114, request).labels.numel()
        mib = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        note(f"A sample of {objects} masks at {size} px: {mib:.0f} MiB at the peak")
        assert mib < objects * size**2 / 2**20 / 8
    run = engine.train(data, model="mask-rcnn", backbone="resnet18", out=tmp_path / "run", epochs=1, batch=1, size=640)
    for count in 40, 400:
        options = {"score": 0, "nms": 1, "max_detections": count, "out": tmp_path / str(count), "device": "cpu"}
        options["size"] = (dataset.sizes[fullest, ::-1] // 2).astype(int).tolist()  # so that none lies in padding
        tracemalloc.start()
        mib = (
            peak_bytes(functools.partial(engine.predict, dataset.image_paths()[fullest], run.last, **options), "cpu")
            / 2**20
        )
        others = tracemalloc.get_traced_memory()[1] / 2**20
        tracemalloc.stop()
        note(f"Predicting, drawing and saving {count} masks: {mib:.0f} MiB of torch's, and {others:.0f} MiB besides")
        assert len(json.loads((options["out"] / "detections.json").read_text())[0]["detections"]) == count
