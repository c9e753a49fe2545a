"""What the models would ask of a GPU, seen on tensors without values."""

import re

import pytest
import torch

from fastdet import models
from fastdet.contract.postprocess import empty_detections
from fastdet.engine.runners import predict_in_half
from fastdet.models.catalogue import entry_of, is_on_a_pyramid
from fastdet.models.rcnn import for_each_detection
from tests.fake_cuda import MixedDevicesError, backward, fake_cuda, on_fake_cuda, watched

# The rest are these with more channels or blocks.
NAMES = [name for name in models.NAMES if not re.match(r"yolox-(tiny|m|l|x|.*[^o]-e2e)|yolov1-r(34|50|101)", name)]
IMAGES, SIDE = 2, 64
LARGE = 16  # channels; a head's outputs have fewer here, and are decoded in float32

# All that may wait for the device. A loss never does, nor does a model with one stage.
SELECTION_WAITS = {"nonzero in selection.select": IMAGES, "nms in selection.select": IMAGES}
DETECTION_HEAD_WAITS = {"nonzero in rcnn.for_each_detection": 1}

# The functions that may widen a large map. Coordinates must be float32, and these ops want the map's dtype for them.
SAMPLING = {"pooling.__init__", "vfnet.forward"}


def built(name):
    with torch.device("meta"):
        return models.build(name, 3, **{"backbone": "resnet18"} if is_on_a_pyramid(name) else {})


def images():
    return torch.empty(IMAGES, SIDE, SIDE, 3, dtype=torch.uint8, device="cuda").permute(0, 3, 1, 2)


def labelled(name):
    boxes, labels = torch.empty(IMAGES, 4, 4, device="cuda"), torch.empty(IMAGES, 4, dtype=torch.int64, device="cuda")
    masks = models.Masks(labels.new_empty(IMAGES, 4, 8, 8), boxes, labels.new_empty(IMAGES, SIDE // 8, SIDE // 8))
    return images(), models.Targets(boxes, labels), *[masks] * entry_of(name).has_masks


def widening(watch):
    """The functions in which a large map goes from half precision to float32."""

    def has_large(layouts, dtypes):
        return any(len(shape) == 4 and shape[1] >= LARGE and dtype in dtypes for shape, dtype in layouts)

    halves = torch.float16, torch.bfloat16
    return {
        caller
        for _, caller, inputs, results in watch.calls
        if has_large(inputs, halves) and has_large(results, [torch.float32])
    }


@pytest.mark.parametrize("name", NAMES)
def test_a_loss_and_its_gradient_stay_on_the_device(name):
    detector = built(name).train()
    detector.is_final_phase, detector.squared_weight = True, 0.5
    with fake_cuda():
        detector, batch = on_fake_cuda(detector), labelled(name)
        with watched() as watch:
            with torch.autocast("cuda", torch.bfloat16):
                losses = detector.loss(*batch)
            widened = widening(watch)
            gradients = backward(torch.stack(list(losses.values())).sum())
    assert not watch.waits
    assert widened <= SAMPLING | {"precision.resized"}  # for its gradient's sake
    assert all(loss.is_cuda and loss.dtype == torch.float32 for loss in losses.values())
    assert all(gradients[weight].is_cuda for weight in detector.parameters())


@pytest.mark.parametrize("name", NAMES)
def test_predicting_waits_only_where_it_must(name):
    detector, entry = models.for_inference(built(name), "meta", dtype=torch.float16), entry_of(name)
    with fake_cuda(), torch.no_grad():
        detector, batch = on_fake_cuda(detector), images()
        with watched() as watch:
            found = predict_in_half(detector, torch.float16, batch, classes=[0, 2])
    expected = SELECTION_WAITS if entry.is_two_stage else {}
    assert watch.waits == expected | (DETECTION_HEAD_WAITS if entry.has_masks or name == "grid-rcnn" else {})
    assert widening(watch) <= SAMPLING
    assert all(field.is_cuda for field in found)
    assert found.boxes.dtype == found.scores.dtype == torch.float32
    decoded = [inputs[0][1] for op, _, inputs, _ in watch.calls if op in ("postprocess", "nms")]
    assert set(decoded) == {torch.float32}


def test_the_heads_on_detections_see_few_shapes():
    sizes = set()

    def head(rois):
        sizes.add(len(rois.boxes))
        return rois.boxes

    with fake_cuda(), watched() as watch:
        found = empty_detections(torch.empty(1, dtype=torch.int64, device="cuda"), 300)
        for watch.rows in 1, 15, 16, 17, 33, 64, 65, 127, 128, 129, 200, 300:
            assert for_each_detection(found, head).shape == (1, 300, 4)
    assert sizes == {16, 32, 64, 128}


def planted(fault):
    """Run a model whose neck first does this to its finest map."""

    def hook(_, arguments):
        fault(arguments[0][0])

    detector = built("yolov1-r18")
    detector.neck.register_forward_pre_hook(hook)
    with fake_cuda():
        detector, batch = on_fake_cuda(detector), images()
        with watched() as watch, torch.autocast("cuda", torch.float16), torch.no_grad():
            detector.predict(batch)
    return watch


@pytest.mark.parametrize("fault", [lambda x: x + torch.ones(2), lambda x: x[torch.arange(2)]])
def test_a_planted_cpu_tensor_is_caught(fault):
    with pytest.raises(MixedDevicesError):
        planted(fault)


@pytest.mark.parametrize(
    ("fault", "wait"),
    [
        (lambda x: x.sum().item(), "item"),
        (lambda x: bool(x.any()), "item"),
        (lambda x: x[:, 0, 0, 0].tolist(), "item"),
        (lambda x: x.cpu(), "download"),
        (lambda x: x.new_tensor([1, 2]), "upload"),
        (lambda x: torch.ones(2).to(x.device), "upload"),
        (lambda x: x.__setitem__(x > 0, x.new_ones(3)), "mask"),
    ],
)
def test_a_planted_wait_is_caught(fault, wait):
    assert list(planted(fault).waits) == [f"{wait} in dense.forward"]


def test_a_planted_widening_is_caught():
    watch = planted(lambda x: torch.nn.functional.interpolate(x, scale_factor=2.0))
    assert widening(watch) == {"dense.forward"}
