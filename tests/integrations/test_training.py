"""Train each framework's own small model, stock and patched side by side."""

import contextlib
import sys
from unittest import mock

import pytest
import torch

import fastdet
from tests import assigners, batches
from tests.inputs import in_order_of
from tests.integrations import differences
from tests.peers.frameworks import using
from tests.peers.trainers import TRAINERS

STEPS = 30


@contextlib.contextmanager
def recording(trainer, assignments):
    """Collect the stock gt_index of each image, in the order of the calls."""

    def recorder(method, to_gt_index):
        def record(*arguments, **options):
            assignments.extend(to_gt_index(result := method(*arguments, **options)))
            return result

        return record

    with contextlib.ExitStack() as stack:
        for owner, name, to_gt_index in trainer.assigners():
            stack.enter_context(mock.patch.object(owner, name, recorder(getattr(owner, name), to_gt_index)))
        yield


@contextlib.contextmanager
def comparing(framework, assignments, tally):
    """Check each of the patch's assignments against the stock one, and go on with that where they differ."""

    def checker(name):
        def check(*arguments, **options):
            ours = getattr(fastdet, name)(*arguments, **options)
            images = len(ours.gt_index) if ours.gt_index.dim() == 2 else 1
            theirs = torch.stack([assignments.pop(0) for _ in range(images)]).view_as(ours.gt_index)
            differing = int((ours.gt_index != theirs).sum())
            tally["positives"] += int((theirs >= 0).sum())
            tally["differing"] += differing
            if differing:
                with torch.no_grad():
                    differences.adopt(name, framework, ours, theirs, arguments, options)
            return ours

        return check

    with contextlib.ExitStack() as stack:
        for path, module in list(sys.modules.items()):
            for name in assigners.NAMES if path.startswith(f"fastdet.integrations.{framework}_") else ():
                if hasattr(module, name):
                    stack.enter_context(mock.patch.object(module, name, checker(name)))
        yield
    assert not assignments


def step(trainer, batch):
    trainer.model.zero_grad()
    losses = trainer.losses(batch)
    sum(losses).backward()
    gradients = [weight.grad.flatten() for weight in trainer.model.parameters() if weight.grad is not None]
    return torch.stack(losses).detach(), torch.cat(gradients)


@pytest.mark.parametrize("name", TRAINERS)
def test_stock_and_patched_train_alike(require, real_data, name):
    data = batches.bccd(real_data("bccd"), STEPS)
    with using(require, TRAINERS[name][0]) as framework:
        trainer = TRAINERS[name][1](3)
        for module in trainer.model.train().modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 0.3  # so that 30 steps give statistics fit for detecting
        optimizer = torch.optim.AdamW(trainer.model.parameters(), 1e-3)
        tally = {"positives": 0, "differing": 0}
        for batch in data:
            with recording(trainer, assignments := []):
                stock_losses, stock_gradient = step(trainer, batch)
            with fastdet.patch(framework) as patch, comparing(framework, assignments, tally):
                losses, gradient = step(trainer, batch)
            assert patch.calls
            assert not patch.fallbacks
            torch.testing.assert_close(losses, stock_losses, rtol=1e-4, atol=0)
            assert (gradient - stock_gradient).abs().max() <= 1e-4 * stock_gradient.abs().max()
            optimizer.step()
        print(f"{name}: {tally}")
        assert tally["differing"] < 0.01 * tally["positives"]

        trainer.model.eval()
        with torch.no_grad():
            expected = trainer.detect(data[-1].images)
            with fastdet.patch(framework) as patch:
                found = trainer.detect(data[-1].images)
        assert patch.calls
        assert min(map(len, expected)) > 10
        found = [own[in_order_of(rows, own)] for rows, own in zip(expected, found, strict=True)]
        torch.testing.assert_close(found, list(expected), rtol=1e-4, atol=1e-6)
