import functools

import pytest
import torch

import fastdet
from tests import box_sets
from tests.peers import nms as peers


def distinct_scores(count):
    return (torch.randperm(count) + 1) / count


def assert_nearly_same(kept, expected):
    """Peers that work in float64, or add an offset, decide a pair at the threshold differently now and then."""
    assert len(set(torch.as_tensor(kept).tolist()) ^ set(expected.tolist())) <= len(expected) / 500


def contender_for(name, require, boxes, scores, threshold):
    if name == "fastdet":
        return functools.partial(fastdet.nms, boxes, scores, threshold)
    if boxes.is_cuda and name != "torchvision":
        pytest.skip("it has no GPU code")
    run, expected = peers.NMS[name](require, boxes, scores, threshold), fastdet.nms(boxes, scores, threshold)
    if not boxes.is_cuda and name in QUADRATIC and len(boxes) * len(expected) > 1e9:
        pytest.skip("quadratic, and by now far behind the R-trees")
    assert_nearly_same(run(), expected)
    return run


QUADRATIC = {"torchvision", "OpenCV", "powerboxes"}
SIZES = [(box_sets.clustered, count) for count in (10, 100, 1000, 5000, 30_000, 100_000, 200_000)]
SIZES += [(make, count) for make in (box_sets.disjoint, box_sets.scattered) for count in (1000, 5000, 30_000)]
SIZES += [(box_sets.disjoint, 200_000)]


@pytest.mark.headline
@pytest.mark.parametrize("name", ["fastdet", *peers.NMS])
@pytest.mark.parametrize(("make", "count"), SIZES)
def test_nms(race, require, is_rehearsal, device, make, count, name):
    if is_rehearsal and (count != 1000 or name not in ("fastdet", "torchvision")):
        pytest.skip("not rehearsed")
    if device == "cuda" and not 1000 <= count <= 100_000:
        pytest.skip("outside the target's range")
    run = contender_for(name, require, make(count).to(device), distinct_scores(count).to(device), 0.5)
    target = 3 if device == "cuda" else 5 if count > 1000 else 2 if count == 1000 or name == "torchvision" else None
    race("nms", f"{count:,} {make.__name__}", name, run, device=device, target=target)


@pytest.mark.parametrize("name", ["fastdet", "torchvision"])
@pytest.mark.parametrize(
    ("make", "threshold"),
    [
        *((make, 0.5) for make in box_sets.ALL if make not in (box_sets.clustered, box_sets.scattered)),
        (box_sets.identical, 1.0),
        (box_sets.scattered, 0.0),
        (box_sets.clustered, 0.95),
    ],
)
def test_awkward(race, require, device, make, threshold, name):
    scores = torch.linspace(0.1, 1, 10_000) if make is box_sets.chain else distinct_scores(10_000)
    run = contender_for(name, require, make(10_000).to(device), scores.to(device), threshold)
    row = f"{make.__name__.replace('_', ' ')}, threshold {threshold}"
    race("nms of 10,000 awkward boxes", row, name, run, device=device, target=1)


@pytest.mark.parametrize("name", ["fastdet", "torchvision"])
@pytest.mark.parametrize("classes", [1, 80, 1203])
@pytest.mark.parametrize("count", [1000, 30_000])
def test_batched_nms(race, require, device, count, classes, name):
    inputs = [
        tensor.to(device)
        for tensor in (box_sets.clustered(count), distinct_scores(count), torch.randint(classes, (count,)))
    ]
    inputs[0] -= inputs[0].min()  # torchvision mixes up classes at negative coordinates
    module = fastdet if name == "fastdet" else peers.peer(require, "torchvision.ops")
    run = functools.partial(module.batched_nms, *inputs, 0.5)
    assert_nearly_same(run(), fastdet.batched_nms(*inputs, 0.5))
    race(
        "batched_nms",
        f"{count:,} boxes, {classes:,} classes",
        name,
        run,
        device=device,
        target=5 if device == "cpu" else 2,
    )


@pytest.mark.parametrize("name", ["fastdet", "OpenCV"])
@pytest.mark.parametrize(
    ("method", "count"), [("gaussian", 100), ("gaussian", 1000), ("linear", 1000), ("gaussian", 10_000)]
)
def test_soft_nms(race, require, device, method, count, name):
    boxes, scores = box_sets.clustered(count).round(), distinct_scores(count)
    run = functools.partial(fastdet.soft_nms, boxes.to(device), scores.to(device), method=method)
    if name == "OpenCV":
        if device == "cuda":
            pytest.skip("it has no GPU code")
        expected, run = run()[0], peers.opencv_soft(require, boxes, scores, method)
        assert_nearly_same(run()[1], expected)
    race("soft_nms", f"{count:,} clustered, {method}", name, run, device=device, target=2)


def test_a_million_boxes(race, check_memory, device):
    run = functools.partial(fastdet.nms, box_sets.disjoint(10**6).to(device), distinct_scores(10**6).to(device), 0.5)
    assert len(run()) == 10**6
    race("nms", "1,000,000 disjoint", "fastdet", run, device=device)
    check_memory("nms, a million boxes", run, device, 200)


@pytest.mark.parametrize("name", ["fastdet", "all disjoint"])
@pytest.mark.parametrize("make", [box_sets.one_huge_box, box_sets.one_far_box, box_sets.far_apart_groups])
def test_outliers_at_most_double_the_time(race, device, make, name):
    boxes = (make if name == "fastdet" else box_sets.disjoint)(100_000).to(device)
    run = functools.partial(fastdet.nms, boxes, distinct_scores(100_000).to(device), 0.5)
    assert len(run()) == 100_000
    race("nms of 100,000 boxes", make.__name__.replace("_", " "), name, run, device=device, target=0.5)
