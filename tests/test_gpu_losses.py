"""Each model's losses and gradient on a GPU are those on the CPU, from the same weights and real images."""

import copy

import pytest
import torch

from fastdet import models
from fastdet.models.catalogue import CATALOGUE
from tests import batches
from tests.peers.two_stage import MaskedBatch


def losses_and_gradient_norm(model, batch, has_masks, monkeypatch):
    random = torch.Generator().manual_seed(0)  # the CPU's, so that both devices sample the same RoIs
    monkeypatch.setattr(
        "fastdet.losses.sampling.uniform", lambda shape, device, _: torch.rand(shape, generator=random).to(device)
    )
    images, targets, masks = MaskedBatch.of(batch).ours()
    losses = model.loss(images, targets, **({"masks": masks} if has_masks else {}))
    sum(losses.values()).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
    return {name: loss.item() for name, loss in losses.items()}, norm.item()


@pytest.mark.parametrize("name", CATALOGUE)
def test_it_is_the_cpus(gpu, real_data, monkeypatch, name):
    entry = CATALOGUE[name]
    options = {"backbone": "resnet18", "semantic": "stuff"}
    model = models.build(name, **{key: options[key] for key in options.keys() & entry.options}).train()
    model.is_final_phase = True  # which adds YOLOX's L1 loss
    batch = batches.coco_mosaics(real_data("coco_photos"), images=1 if entry.is_two_stage else 2, size=256)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        (losses, norm), (expected_losses, expected_norm) = (
            losses_and_gradient_norm(copy.deepcopy(model).to(device), batch.to(device), entry.has_masks, monkeypatch)
            for device in (gpu, "cpu")
        )
    # An untrained model's scores nearly tie, so rounding changes a few positives, and with two stages the proposals.
    tolerance = 0.1 if entry.is_two_stage else 0.01
    assert losses == pytest.approx(expected_losses, rel=tolerance, abs=1e-3)
    assert norm == pytest.approx(expected_norm, rel=0.1)
