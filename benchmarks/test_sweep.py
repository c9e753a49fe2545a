"""Every op that takes a batch, at the ends of the sizes that users bring, and in every layout."""

import functools

import pytest
import torch

import fastdet
from benchmarks.test_assigners import direct
from benchmarks.test_postprocess import PEERS as POSTPROCESSORS
from fastdet import scenes
from tests import assigners
from tests.inputs import from_corners, in_float32
from tests.peers import simota
from tests.peers.assigners import PEERS
from tests.peers.frameworks import peer
from tests.peers.yolox_loss import peer_loss, raw_outputs, yolox_decoded

# The images, their side, the classes, and the boxes of each image.
SHAPES = {
    "256 images, 160 px, 20 classes, 6 boxes": (256, 160, 20, [6] * 256),
    "1 image, 160 px, 1 class, 2 boxes": (1, 160, 1, [2]),
    "16 images, 416 px, 4 classes, no boxes": (16, 416, 4, [0] * 16),
    "1 image, 2,560 px, 3 classes, 60 boxes": (1, 2560, 3, [60]),
    "2 images, 352 px, 1,203 classes, 12 boxes": (2, 352, 1203, [12, 12]),
    "1 image, 448 px, 2 classes, 5,000 boxes": (1, 448, 2, [5000]),
    "24 images, 288 px, 7 classes, 0 to 600 boxes": (24, 288, 7, [600, *(image % 4 for image in range(23))]),
}


@functools.lru_cache(1)
def scene_of(shape):
    images, size, classes, counts = SHAPES[shape]
    scene = scenes.generate(images=images, size=size, classes=classes, boxes=max(counts), seed=5)
    is_real = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    return scene._replace(gt_labels=scene.gt_labels.where(is_real, -1))


def patched(framework, run):
    """Give the call as it is while the patch lasts, and the means to start that."""
    return run, functools.partial(fastdet.patch, framework)


@pytest.mark.parametrize("name", ["simota_assign", *PEERS])
@pytest.mark.parametrize("shape", SHAPES)
def test_assigners(race_together, require, shape, name):
    framework, prepare = PEERS.get(name, ("mmdet", simota.mmdet))
    peer(require, framework)
    ours, (theirs, to_gt_index) = direct(name, scene := scene_of(shape)), prepare(scene_of(shape))
    expected = ours()
    if scene.gt_labels.numel():  # without any, Ultralytics gives other types
        # tests/peers/ accounts for these: ties, rounded costs, and anchors that learn nothing.
        assert (to_gt_index(theirs()) != expected.gt_index).sum() <= 0.15 * expected.foreground.sum() + 2
    runs = {"fastdet": ours, "fastdet, patched in": patched(framework, theirs), "stock": theirs}
    race_together(f"Sweep: {name}", shape, runs, target=(2, 2))


@pytest.mark.parametrize("shape", SHAPES)
def test_yolox_loss(race_together, require, shape):
    raw, (losses, rule) = raw_outputs(scene := scene_of(shape)), peer_loss(require, "yolox", scene_of(shape), False)
    decoded = [yolox_decoded(scene, raw)[0].detach().requires_grad_()]
    reg, obj, cls = parts = [
        part.detach().contiguous().requires_grad_() for part in raw.split([4, 1, raw.shape[2] - 5], 2)
    ]

    def ours():
        total = fastdet.losses.yolox_loss(reg, cls, obj, *scene[3:], candidates=rule).total
        return total, torch.autograd.grad(total, parts)

    def theirs():
        total = sum(losses(decoded))
        return total, torch.autograd.grad(total, decoded)

    torch.testing.assert_close(ours()[0], theirs()[0], rtol=0.05, atol=0)  # tiny boxes borrow, by costs that it rounds
    runs = {"fastdet": ours, "fastdet, patched in": patched("yolox", theirs), "stock": theirs}
    race_together("Sweep: yolox_loss and backward", shape, runs, target=(2, 2))


@pytest.mark.parametrize("shape", SHAPES)
def test_focal_loss(race_together, require, shape):
    focal, scene = peer(require, "torchvision.ops").sigmoid_focal_loss, scene_of(shape)
    logits, labels = scene.pred_cls.clone().requires_grad_(), fastdet.simota_assign(*scene).labels
    targets = (labels[..., None] == torch.arange(logits.shape[2])).float()
    runs = {
        "fastdet": lambda: torch.autograd.grad(fastdet.losses.focal_loss(logits, labels).sum(), logits),
        "torchvision": lambda: torch.autograd.grad(focal(logits, targets, reduction="sum"), logits),
    }
    torch.testing.assert_close(*(run() for run in runs.values()), rtol=1e-3, atol=1e-6)
    race_together("Sweep: focal_loss and backward", shape, runs, target=2)


@pytest.mark.parametrize("name", POSTPROCESSORS)
@pytest.mark.parametrize("shape", SHAPES)
def test_postprocess(race_together, require, shape, name):
    """On each peer's own input."""
    prepare, twin = POSTPROCESSORS[name]
    ours, theirs = twin(scene := scene_of(shape), score_threshold=0.01), prepare(require, scene, 0.01)
    assert [len(rows) if rows is not None else 0 for rows in theirs()] == pytest.approx(
        ours().counts.tolist(), abs=2, rel=0.01
    )
    runs = {"fastdet": ours, "fastdet, patched in": patched(name.lower(), theirs), "stock": theirs}
    race_together(f"Sweep: postprocess, as {name}", shape, runs, target=(2, 2))


LAYOUTS = {
    "float32": in_float32,
    "float16 scores": lambda scene: scene._replace(pred_cls=scene.pred_cls.half(), pred_obj=scene.pred_obj.half()),
    "bfloat16 scores": lambda scene: scene._replace(
        pred_cls=scene.pred_cls.bfloat16(), pred_obj=scene.pred_obj.bfloat16()
    ),
    "slices of one tensor": lambda scene: slices_of(side_by_side(scene), scene),
    "slices of one channel-first tensor": lambda scene: slices_of(side_by_side(scene).mT.contiguous().mT, scene),
}


def side_by_side(scene):
    return torch.cat([scene.pred_boxes, scene.pred_obj[..., None], scene.pred_cls], dim=-1)


def slices_of(outputs, scene):
    return scene._replace(pred_boxes=outputs[..., :4], pred_obj=outputs[..., 4], pred_cls=outputs[..., 5:])


@pytest.mark.parametrize("rule", ["box_or_center", "center"])
def test_a_real_heads_layout(race_together, real_scene, device, rule):
    scene = in_float32(real_scene).to(device)
    scene = scene._replace(
        **{name: from_corners(getattr(scene, name), "cxcywh") for name in ("pred_boxes", "gt_boxes")}
    )
    narrow = slices_of(side_by_side(scene).bfloat16(), scene)
    wide = scenes.Scene(*(tensor.float().contiguous() for tensor in narrow))
    runs = {
        name: functools.partial(fastdet.simota_assign, *own, box_format="cxcywh", candidates=rule)
        for name, own in (("fastdet", wide), ("bfloat16 slices of one cxcywh tensor", narrow))
    }
    torch.testing.assert_close(*(run() for run in runs.values()), rtol=0, atol=0)
    race_together("SimOTA on 8 real images, beside contiguous float32", rule, runs, device=device, target=-1.3)


@pytest.mark.parametrize("name", [*assigners.NAMES, "postprocess", "box_iou", "nms", "focal_loss"])
def test_layouts(race_together, device, name):
    """The target is at most 1.5x the time on contiguous float32. Under torch.compile, a call also checks its guards."""
    scene, runs = scenes.generate(images=6, size=544, classes=37, boxes=21, seed=5).to(device), {}
    labels = fastdet.simota_assign(*scene).labels

    def call_on(own):
        if name in assigners.NAMES:
            return getattr(fastdet, name), *assigners.call_on(name, own)
        return {
            "postprocess": (fastdet.postprocess, own[:3], {"from_logits": True}),
            "box_iou": (fastdet.box_iou, (own.gt_boxes, own.pred_boxes), {}),
            "nms": (fastdet.nms, (own.pred_boxes[0], own.pred_obj[0], 0.5), {}),
            "focal_loss": (fastdet.losses.focal_loss, (own.pred_cls, labels), {}),
        }[name]

    torch.compiler.reset()
    for layout, change in (LAYOUTS | {"compiled": LAYOUTS["float32"]}).items():
        op, arguments, options = call_on(change(scene))
        runs[layout] = functools.partial(torch.compile(op) if layout == "compiled" else op, *arguments, **options)
        torch.testing.assert_close(
            runs[layout](),
            op(
                *(
                    own.float().contiguous() if torch.is_tensor(own) and own.is_floating_point() else own
                    for own in arguments
                ),
                **options,
            ),
        )
    race_together("Layouts", name, {"fastdet": runs.pop("float32"), **runs}, device=device, target=-1.5)
