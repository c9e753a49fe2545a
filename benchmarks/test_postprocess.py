import functools

import pytest
import torch

import fastdet
from benchmarks.measure import as_graph
from tests.inputs import assert_identical
from tests.peers import nms as peers


def ours(*predictions, **options):
    run = functools.partial(fastdet.postprocess, *predictions, **options)
    first_image = [tensor[:1].cpu() for tensor in predictions]
    expected = fastdet.reference.postprocess(*first_image, **options).unpadded()[0]
    assert_identical([field.cpu() for field in run().unpadded()[0]], list(expected))
    return run


def from_logits(scene, **options):
    return ours(scene.pred_boxes, scene.pred_cls.float(), scene.pred_obj.float(), from_logits=True, **options)


def in_yolox_layout(scene, **options):
    x = peers.yolox_outputs(scene)
    return ours(
        x[..., :4], x[..., 5:], x[..., 4], from_logits=False, box_format="cxcywh", max_detections=None, **options
    )


def in_ultralytics_layout(scene, **options):
    x = peers.ultralytics_outputs(scene).mT
    return ours(x[..., :4], x[..., 4:], from_logits=False, box_format="cxcywh", **options)


OURS = {
    "fastdet": from_logits,
    "fastdet, YOLOX's input": in_yolox_layout,
    "fastdet, Ultralytics' input": in_ultralytics_layout,
}
PEERS = {"YOLOX": (peers.yolox, in_yolox_layout), "Ultralytics": (peers.ultralytics, in_ultralytics_layout)}


@pytest.mark.parametrize("name", [*OURS, *PEERS])
@pytest.mark.parametrize("threshold", [0.001, 0.01, 0.25])
def test_real_outputs(race, require, real_scene, device, threshold, name):
    scene = real_scene.to(device)
    if name in OURS:
        run = OURS[name](scene, score_threshold=threshold)
    else:
        theirs, twin = PEERS[name]
        run, counts = theirs(require, scene, threshold), twin(scene, score_threshold=threshold)().counts
        assert [len(rows) for rows in run()] == pytest.approx(counts.tolist(), abs=2)  # their class offsets round
    race("postprocess, 8 real images", f"score {threshold}", name, run, device=device, target=10)


@pytest.mark.headline
@pytest.mark.parametrize("name", ["fastdet", "fastdet, graph replay"])
@pytest.mark.parametrize(
    ("images", "table", "gpu_seconds"),
    [(1, "postprocess, one real image", 60e-6), (64, "postprocess, 64 real images", 150e-6)],
    ids=["1", "64"],
)
def test_a_batch(race, real_scene, device, images, table, gpu_seconds, name):
    if device == "cpu" and name != "fastdet":
        pytest.skip("for the GPU")
    chosen = torch.arange(images) % len(real_scene.pred_boxes)
    scene = real_scene._replace(**{field: getattr(real_scene, field)[chosen] for field in real_scene._fields[:3]})
    run = from_logits(scene.to(device))
    run = as_graph(run) if "graph" in name else run
    race(table, "score 0.01", name, run, device=device, gpu_seconds=gpu_seconds)


@pytest.mark.parametrize("name", ["fastdet", "fastdet, no cap", "torchvision"])
def test_every_class_of_every_anchor(race, require, real_scene, device, name):
    boxes, cls, obj = (tensor[:1].float().to(device) for tensor in real_scene[:3])
    options = {"from_logits": True, "multi_label": True, "score_threshold": 0}
    run = ours(boxes, cls, obj, **options)
    if name == "fastdet, no cap":
        capped, run = run(), functools.partial(fastdet.postprocess, boxes, cls, obj, max_detections=None, **options)
        assert_identical(run().boxes[:, :300], capped.boxes)
    elif name == "torchvision":
        nms, expected = peers.peer(require, "torchvision.ops").nms, run().scores[0]

        def run():
            scores = (cls[0].sigmoid() * obj[0, :, None].sigmoid()).T
            return torch.cat([column[nms(boxes[0], column, 0.65)] for column in scores]).topk(300).values

        torch.testing.assert_close(run(), expected)
    race("postprocess, one real image", "multi_label at score 0", name, run, device=device, target=1)
