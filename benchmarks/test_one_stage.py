"""The one-stage family beside MMDetection's, from the same weights."""

import functools

import pytest
import torch

import fastdet
from benchmarks.beside_mmdet import SIZE, mosaics, training_steps, twin_of
from fastdet import models
from fastdet.data.batches import Batch
from tests.inputs import in_float32
from tests.peers.frameworks import peer
from tests.peers.one_stage import CONFIGS, OneStage, named_losses, samples

each_model = pytest.mark.parametrize("name", [name for name in CONFIGS if "," not in name])


@pytest.fixture
def pair(require, real_data, tmp_path, device, name):
    peer(require, "mmdet")
    batch = mosaics(real_data, device)
    theirs = OneStage(name, 80, batch._replace(images=batch.images[..., :256, :256]))
    return twin_of(theirs, tmp_path, device), theirs, batch


def padded(batch):
    return [torch.nn.utils.rnn.pad_sequence(part, batch_first=True, padding_value=-1) for part in batch[1:]]


@each_model
def test_labelling_and_loss(pair, race_together, device, name):
    """With the backward pass, from the outputs as each one's head gives them."""
    ours, theirs, batch = pair
    head, targets, truth = theirs.model.bbox_head, models.Targets(*padded(batch)), samples(batch)
    with torch.no_grad():
        rows = tuple(output.requires_grad_() for output in ours(batch.images))
        maps = [[x.requires_grad_() for x in own] for own in theirs.model(theirs.inputs(batch)["inputs"])]

    def fast():
        total = ours.assess(rows, (SIZE, SIZE), targets).total
        return total, torch.autograd.grad(total, rows)

    def stock():
        losses = head.loss_by_feat(
            *map(list, maps), [own.gt_instances for own in truth], [own.metainfo for own in truth]
        )
        total = sum(named_losses(losses).values())
        return total, torch.autograd.grad(total, [x for own in maps for x in own], allow_unused=True)

    torch.testing.assert_close(fast()[0], stock()[0], rtol=1e-4 if device == "cpu" else 2e-2, atol=0)  # cuDNN's TF32
    race_together(
        f"Labelling and loss, 2 images of {SIZE} px", name, {"fastdet": fast, "mmdet": stock}, device=device, target=5
    )


@each_model
def test_training_step(pair, race_together, device, name):
    ours, theirs, batch = pair
    runs = training_steps(ours, Batch(batch.images, *padded(batch)), theirs, batch, device)
    torch.testing.assert_close(*(run() for run in runs.values()), rtol=1e-4 if device == "cpu" else 2e-2, atol=0)
    race_together(
        f"A one-stage step, 2 images of {SIZE} px", name, runs, device=device, target=1.5 if device == "cpu" else None
    )


def test_ota_beside_simota(race_together, note, real_scene, device):
    boxes, cls, obj, *others = in_float32(real_scene).to(device)
    logits = (cls.sigmoid() * obj.sigmoid()[..., None]).logit(1e-12)
    ota, plain = (
        functools.partial(module.ota_assign, boxes, logits, *others) for module in (fastdet, fastdet.reference)
    )
    simota = functools.partial(fastdet.simota_assign, boxes, logits, None, *others, topk=20, iou_weight=1.5)
    exact, quick = ota(), simota()
    assert (exact.gt_index != plain().gt_index).sum() <= 0.002 * exact.foreground.sum()
    same = (exact.foreground & (exact.gt_index == quick.gt_index)).sum() / exact.foreground.sum()
    counts = f"OTA has {exact.foreground.sum()} positives and SimOTA {quick.foreground.sum()}"
    note(f"{counts}; SimOTA gives {same:.0%} of the former the same box")
    race_together(
        "ota_assign", "8 real images", {"fastdet": ota, "reference": plain, "simota_assign": simota}, device=device
    )
