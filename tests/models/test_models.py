import hashlib

import pytest
import torch

import fastdet
from fastdet import engine, models
from tests.peers import yolox_models
from tests.peers.frameworks import peer

MILLIONS = {"nano": 0.91, "tiny": 5.06, "s": 9.0, "m": 25.3, "l": 54.2, "x": 99.1, "darknet53": 63.7}
SMALL = [("yolox-nano", {}), ("yolov1-r18", {}), ("yolov1-r18", {"depthwise": True})]


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def settled(model, run):
    """Give the batch norms weights and statistics that tell each from the others."""
    for module in model.train().modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.2, 0.6)
            torch.nn.init.normal_(module.bias, 1, 0.3)  # around 0, a random network magnifies rounding
    with torch.no_grad():
        run(pixels(4, 3, 96, 96).float())
    return model.eval()


@pytest.mark.parametrize("variant", MILLIONS)
def test_each_yolox_is_recognised_and_gives_the_originals_outputs(require, tmp_path, variant):
    peer(require, "yolox")
    theirs = yolox_models.build(variant)
    settled(theirs.backbone, theirs.backbone)
    theirs.eval().head.decode_in_inference = False
    torch.save({"model": theirs.state_dict()}, tmp_path / "weights.pth")
    ours, images = engine.load(tmp_path / "weights.pth"), pixels(2, 3, 64, 96)
    (tmp_path / "weights.pth").unlink()

    assert ours.description.model == f"yolox-{variant}"
    digits = len(str(MILLIONS[variant]).partition(".")[2])
    assert round(sum(weight.numel() for weight in ours.parameters()) / 1e6, digits) == MILLIONS[variant]
    with torch.no_grad():
        for model in ours, models.for_inference(ours):
            reg, cls, obj = model(images)
            torch.testing.assert_close(
                torch.cat([reg, obj.sigmoid(), cls.sigmoid()], -1), theirs(images.float()), rtol=1e-4, atol=2e-5
            )


def test_end_to_end_has_as_many_parameters_as_in_the_paper():
    with torch.device("meta"):
        count = sum(weight.numel() for weight in models.build("yolox-darknet53-e2e").parameters())
    assert count == pytest.approx(67.27e6, abs=0.02e6)


def test_yoloxs_loss_is_the_originals(require, nano_weights):
    peer(require, "yolox")
    ours, theirs = engine.load(nano_weights).train(), yolox_models.build("nano").train()
    theirs.load_state_dict(torch.load(nano_weights)["model"])
    ours.is_final_phase = theirs.head.use_l1 = True
    images, rows = pixels(2, 3, 128, 160), torch.tensor([[[3.0, 60, 50, 70, 41]], [[17, 91, 70, 50, 90]]])
    corners = torch.cat([rows[..., 1:3] - rows[..., 3:] / 2, rows[..., 1:3] + rows[..., 3:] / 2], -1)
    losses, expected = ours.loss(images, models.Targets(corners, rows[..., 0])), theirs(images.float(), rows)
    names = {"box": "iou_loss", "obj": "conf_loss", "cls": "cls_loss", "l1": "l1_loss"}
    torch.testing.assert_close(losses, {name: expected[names[name]] for name in losses}, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("name", "options"), [*SMALL, ("yolov1-r50", {}), ("yolox-nano-e2e", {}), ("fcos", {"caffe": True})]
)
def test_folding_changes_nothing_and_leaves_the_original_trainable(name, options):
    model, images = models.build(name, num_classes=3, **options), pixels(2, 3, 64, 96)
    folded = models.for_inference(settled(model, model))
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    for batch in images, images[:1, :, :32]:
        torch.testing.assert_close(folded(batch), model(batch), rtol=1e-4, atol=1e-4)
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(("name", "options"), SMALL[::2])
def test_it_learns_to_find_a_box_in_an_image_of_an_odd_size(name, options):
    model, images = models.build(name, num_classes=3, **options), torch.zeros(2, 3, 70, 90, dtype=torch.uint8)
    images[0, :, 20:60, 36:80] = 255
    box = torch.tensor([[36.0, 20, 80, 60]])
    targets = models.Targets([box, torch.empty(0, 4)], [torch.tensor([2]), torch.empty(0)])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3 if "nano" in name else 3e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
    for _ in range(50):
        optimizer.zero_grad()
        sum(model.loss(images, targets).values()).backward()
        optimizer.step()
        schedule.step()
    found = model.predict(images, max_detections=1)
    assert found.labels[0].tolist() == [2]
    assert fastdet.box_iou(found.boxes[0], box) > 0.7


def test_yolov1s_score_is_the_root_of_objectness_times_class():
    model = models.build("yolov1-r18", num_classes=2)
    reg, cls, obj = (
        torch.zeros(1, 2, 4),
        torch.tensor([[[0.1, 0.8], [0.0, 0.0]]]).logit(),
        torch.full((1, 2, 1), 0.2).logit(),
    )
    (found,) = model.detect((reg, cls, obj), (32, 64), **model.thresholds()).unpadded()
    torch.testing.assert_close(found[:3], (torch.tensor([[0.0, 0, 32, 32]]), torch.tensor([0.4]), torch.tensor([1])))
    assert (model.description.preprocessing.size, model.thresholds()) == (
        (416, 416),
        {"score_threshold": 0.01, "iou_threshold": 0.5},
    )


def test_the_resnet_sees_what_it_was_pretrained_on():
    import timm

    ours, images = models.build("yolov1-r18").backbone.eval(), pixels(1, 3, 64, 64).float()
    theirs = timm.create_model("resnet18.tv_in1k").eval()
    theirs.load_state_dict(theirs.state_dict() | ours.body.state_dict())
    mean, std = (torch.tensor(theirs.pretrained_cfg[name]).view(3, 1, 1) for name in ("mean", "std"))
    torch.testing.assert_close(
        ours(images), [theirs.forward_features((images[:, [2, 1, 0]] / 255 - mean) / std)], rtol=1e-3, atol=1e-3
    )


# A stored file names its tensors. Changing any needs a new format version, and a migration.
LAYOUTS = {
    "yolox-nano": "8971e8ca49c5",
    "yolox-tiny": "d62575fbf633",
    "yolox-s": "54a65908f2a5",
    "yolox-m": "04a5a953e9d8",
    "yolox-l": "436f2df201ae",
    "yolox-x": "47c3aea46b30",
    "yolox-darknet53": "634c16f3dbb7",
    "yolov1-r18": "410a5ed17e0f",
    "yolov1-r34": "085473ceefd4",
    "yolov1-r50": "9ef2a9dd563d",
    "yolov1-r101": "68d3423bb278",
    "yolox-nano-e2e": "15c990f43258",
    "yolox-tiny-e2e": "e07f8b160d8b",
    "yolox-s-e2e": "a2552e630da8",
    "yolox-m-e2e": "0adcfe4fc0e7",
    "yolox-l-e2e": "bdd9f67bb3fb",
    "yolox-x-e2e": "c3f41d172bca",
    "yolox-darknet53-e2e": "cd2470cc6c38",
    "retinanet": "7362ed3364eb",
    "ghm": "067138fb03a6",
    "fsaf": "503cafbea7f8",
    "fsaf-free": "c6ba71d62575",
    "foveabox": "c6ba71d62575",
    "vfnet": "b91ea002df24",
    "fcos": "d42a34f30930",
    "atss": "88b8f941e7ea",
    "ota": "d42a34f30930",
    "faster-rcnn": "32ae4ccb37c3",
    "mask-rcnn": "fb4a3827710d",
    "cascade-rcnn": "565e15c22421",
    "cascade-mask-rcnn": "6d34f696f7ce",
    "grid-rcnn": "ee84e67b7380",
    "htc": "9ce9d191d6f7",
}


@pytest.mark.parametrize("name", models.NAMES)
def test_stored_tensors_keep_their_names_and_shapes(name):
    with torch.device("meta"):
        shapes = sorted((key, *tensor.shape) for key, tensor in models.build(name).state_dict().items())
    assert hashlib.sha256(repr(shapes).encode()).hexdigest()[:12] == LAYOUTS[name]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "yolox"}, "model is 'yolox'; use one of 'yolox-nano'"),
        ({"num_classes": 0}, "num_classes is 0"),
        ({"num_classes": 3, "class_names": ["a"]}, "1 class names for 3 classes"),
        ({"depthwise": True}, "yolox-nano has no option depthwise"),
    ],
)
def test_build_names_what_is_wrong(arguments, message):
    with pytest.raises(ValueError, match=message):
        models.build(**{"name": "yolox-nano"} | arguments)


def test_channels_last_arrays_are_refused():
    with pytest.raises(ValueError, match=r"images has shape \[1, 64, 64, 3\] but must be \[B, 3, H, W\]"):
        models.build("yolox-nano").predict(pixels(1, 64, 64, 3))
