import functools

import pytest
import torch

import fastdet
from benchmarks import batched_simota
from benchmarks.measure import as_graph
from fastdet import scenes
from fastdet.reference.near_ties import unexplained_anchors
from tests import awkward
from tests.inputs import in_float32
from tests.peers.simota import PEERS

generate = functools.lru_cache(maxsize=1)(scenes.generate)


def ours(scene, rule="box_or_center"):
    run = functools.partial(fastdet.simota_assign, *scene, candidates=rule)
    assert not unexplained_anchors(run().gt_index, *scene, candidates=rule).any()
    return run


def contender_for(name, scene, rule, require):
    """Give a function that assigns the scene, after checking its result."""
    if name == "fastdet":
        return ours(scene, rule)
    if name == "reference":
        run = functools.partial(fastdet.reference.simota_assign, *scene, candidates=rule)
        gt_index = run().gt_index
    elif name in ("batched", "compiled"):
        torch.compiler.reset()
        assign = torch.compile(batched_simota.assign, fullgraph=True, dynamic=False, disable=name == "batched")
        run = functools.partial(assign, *scene, rule == "center")
        gt_index = run()
    else:
        prepare, _, installed = PEERS[name]
        require(installed, f"{name} is not installed; run scripts/install-peers")
        run, to_gt_index = prepare(scene)
        gt_index = to_gt_index(run())
    # Adding 1e5 to rank borrowed anchors rounds their costs, so baselines differ on a few of those.
    result = fastdet.simota_assign(*scene, candidates=rule)
    assert (gt_index != result.gt_index).sum() <= 0.15 * result.num_positives.sum()
    return run


def contenders(rule):
    return ["fastdet", "reference", "batched", "compiled", *(name for name, peer in PEERS.items() if peer[1] == rule)]


@pytest.mark.parametrize(
    ("rule", "name"), [(rule, name) for rule in ("box_or_center", "center") for name in contenders(rule)]
)
def test_real_outputs(race, require, real_scene, device, rule, name):
    run = contender_for(name, in_float32(real_scene).to(device), rule, require)
    target = {"mmdet": 1000, "yolox-0.3.0": 400, "yolox": 200, "compiled": 100}.get(name) if device == "cpu" else None
    race("SimOTA, 8 real images", rule, name, run, device=device, target=target)


SIZES = {
    "1 class, 1 box": {"classes": 1, "boxes": 1},
    "1 class, 30 boxes": {"classes": 1},
    "80 classes, 30 boxes, untrained": {"trained": False},
    "80 classes, 300 boxes, untrained": {"boxes": 300, "trained": False},
    "80 classes, 2,000 boxes": {"boxes": 2000},
    "1,203 classes, 1 box": {"classes": 1203, "boxes": 1},
    "1,203 classes, 30 boxes": {"classes": 1203},
    "1,203 classes, 2,000 boxes": {"classes": 1203, "boxes": 2000},
}


@pytest.mark.parametrize("name", ["fastdet", "batched", "compiled", "yolox"])
@pytest.mark.parametrize("size", SIZES)
def test_sizes(race, require, size, name):
    # Under today's rule, where the peers are at their fastest.
    scene = generate(images=1, **SIZES[size])
    if name == "yolox" and scene.gt_labels.numel() * scene.pred_cls.numel() > 2**30:
        pytest.skip("its G x A x C tensors would take tens of GiB")
    race("SimOTA, one image", size, name, contender_for(name, scene, "center", require), target=10)


@pytest.mark.parametrize("name", ["fastdet", "ordinary"])
@pytest.mark.parametrize("reshape", awkward.ALL)
def test_awkward(race, device, reshape, name):
    sizes = {"classes": 1203} if reshape is awkward.logits_near_zero else {"boxes": 300}
    scene = generate(images=4, **sizes)
    run = ours((reshape(scene) if name == "fastdet" else scene).to(device))
    race("SimOTA, 4 awkward images", reshape.__name__.replace("_", " "), name, run, device=device, target=0.1)


@pytest.mark.headline
@pytest.mark.parametrize("name", ["fastdet", "fastdet, graph replay"])
def test_a_batch(race, is_rehearsal, device, name):
    if device == "cpu" and name != "fastdet":
        pytest.skip("for the GPU")
    run = ours(generate(images=1 if is_rehearsal else 64).to(device))
    run = as_graph(run) if "graph" in name else run
    race("SimOTA, 64 images", "30 boxes each", name, run, device=device, gpu_seconds=100e-6)


def test_a_batch_beside_the_compiled_baseline(race_together, require, is_rehearsal, device):
    if device == "cpu" and not is_rehearsal:
        pytest.skip("for the GPU")
    scene = generate(images=1 if is_rehearsal else 64).to(device)
    names = "fastdet", "batched" if is_rehearsal else "compiled"
    runs = {name: contender_for(name, scene, "box_or_center", require) for name in names}
    race_together("SimOTA, 64 images", "30 boxes each, beside torch.compile", runs, device=device, target=10)


@pytest.mark.parametrize(("size", "boxes", "most_mib"), [(1280, 5000, 32), (4064, 50_000, 320)])
def test_memory(race, check_memory, device, size, boxes, most_mib):
    scene = generate(images=1, size=size, boxes=boxes).to(device)
    row = f"{boxes:,} boxes, {len(scene.anchors):,} anchors"
    run = functools.partial(fastdet.simota_assign, *scene)
    race("SimOTA, one crowded image", row, "fastdet", run, device=device)
    check_memory(f"SimOTA, {row}", run, device, most_mib)
