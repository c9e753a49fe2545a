"""Each framework's whole training step, stock and patched."""

import contextlib

import pytest
import torch

import fastdet
from tests import batches
from tests.peers.frameworks import using
from tests.peers.trainers import TRAINERS

DATA = {
    "COCO mosaics": ("coco_photos", batches.coco_mosaics, 80),
    "crowded nuclei": ("nuclei", batches.crowded_nuclei, 1),
}


@pytest.mark.parametrize("contender", ["fastdet", "stock"])
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("name", ["yolox", "yolox-0.3.0", "mmdet-yolox", "mmdet-rtmdet", "ultralytics-yolo26"])
def test_training_step(race, require, real_data, device, name, data, contender):
    folder, read, classes = DATA[data]
    with using(require, TRAINERS[name][0]) as framework:
        batch, trainer = read(real_data(folder)).to(device), TRAINERS[name][1](classes)
        # At a rate of 0 every round, and both contenders, have the same weights.
        optimizer = torch.optim.SGD(trainer.model.to(device).train().parameters(), 0, momentum=0.9)

        def step():
            optimizer.zero_grad()
            (loss := sum(trainer.losses(batch))).backward()
            optimizer.step()
            return loss

        expected = step()
        with fastdet.patch(framework) if contender == "fastdet" else contextlib.nullcontext():
            # tests/integrations/ accounts for the rest: small nuclei borrow, by costs that the peers round.
            torch.testing.assert_close(step(), expected, rtol=0.02, atol=0)
            race(
                "A training step, 4 images of 640 px",
                f"{name}, {data}",
                contender,
                step,
                device=device,
                with_memory=True,
            )
