"""What the benchmarks of the models beside MMDetection's share."""

import dataclasses

import torch

from benchmarks.test_train import published
from fastdet import engine
from fastdet.engine.learner import Learner
from tests import batches

SIZE = 512


def mosaics(real_data, device):
    batch = batches.coco_mosaics(real_data("coco_photos"), 2, SIZE)
    return batch._replace(boxes=[boxes + torch.rand_like(boxes) / 4 for boxes in batch.boxes]).to(device)  # no ties


def twin_of(theirs, folder, device):
    ours = engine.load(path := theirs.save(folder / "weights.pth")).to(device).train()
    path.unlink()
    return ours


def training_steps(ours, our_batch, theirs, their_batch, device):
    """In float32 and at a rate of 0, so that every round has the same weights."""
    recipe = dataclasses.replace(published(precision="float32"), freeze=2, clip=35.0, ema=0.0)
    learner = Learner(ours, recipe, torch.device(device))
    our_batch = our_batch._replace(images=our_batch.images.byte().contiguous(memory_format=torch.channels_last))
    optimizer = torch.optim.SGD([weight for weight in theirs.model.parameters() if weight.requires_grad], 0, 0.9)

    def stock():
        optimizer.zero_grad()
        (total := sum(theirs.losses(their_batch).values())).backward()
        optimizer.step()
        return total.detach()

    return {"fastdet": lambda: sum(learner.step([our_batch], 0, 1).values()), "mmdet": stock}
