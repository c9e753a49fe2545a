import functools

import pytest
import torch

import fastdet
from tests import box_sets
from tests.inputs import random_boxes


@pytest.mark.parametrize("name", ["fastdet", "reference", "torchvision", "powerboxes"])
@pytest.mark.parametrize(("rows", "columns"), [(10, 10), (30, 8400), (8400, 30), (1000, 1000)])
def test_pairwise(race, device, rows, columns, name):
    # Few pairs overlap, as in an image. That is the best case for powerboxes, which branches on it.
    a, b = box_sets.disjoint(rows).to(device), box_sets.disjoint(columns).to(device)
    if name == "powerboxes":
        if device == "cuda":
            pytest.skip("it has no GPU code")
        powerboxes = pytest.importorskip("powerboxes")
        distance = powerboxes.iou_distance if torch.get_num_threads() == 1 else powerboxes.parallel_iou_distance
        run = functools.partial(distance, a.numpy(), b.numpy())
        result = 1 - torch.from_numpy(run()).float()
    else:
        module = {"fastdet": fastdet, "reference": fastdet.reference}.get(name) or pytest.importorskip(
            "torchvision"
        ).ops
        run = functools.partial(module.box_iou, a, b)
        result = run()
    torch.testing.assert_close(result, fastdet.reference.box_iou(a, b))
    # At 10 x 10, a call through torch's dispatcher costs more than powerboxes' whole run.
    target = 3 if name == "torchvision" or (name == "powerboxes" and rows * columns > 100) else None
    race("box_iou", f"{rows:,} x {columns:,}", name, run, device=device, target=target)


@pytest.mark.parametrize("name", ["fastdet", "reference", "torchvision"])
@pytest.mark.parametrize(("count", "aligned"), [(200, True), (100_000, True), (1000, False)])
def test_ciou_with_gradient(race, device, count, aligned, name):
    a, b = random_boxes(count).to(device).requires_grad_(), random_boxes(count).to(device)
    if name == "torchvision":
        ops = pytest.importorskip("torchvision").ops
        score = (lambda a, b: 1 - ops.complete_box_iou_loss(a, b)) if aligned else ops.complete_box_iou
    else:
        score = functools.partial(
            (fastdet if name == "fastdet" else fastdet.reference).box_iou, kind="ciou", aligned=aligned
        )

    def run():
        return torch.autograd.grad(score(a, b).sum(), a)

    expected = torch.autograd.grad(fastdet.reference.box_iou(a, b, kind="ciou", aligned=aligned).sum(), a)
    torch.testing.assert_close(run(), expected, rtol=1e-2, atol=1e-3)
    row = f"{count:,} aligned" if aligned else f"{count:,} x {count:,}"
    race("CIoU and its gradient", row, name, run, device=device, target=2)
