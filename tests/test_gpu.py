"""What only a real GPU can show."""

import subprocess
import sys
from typing import NamedTuple

import pytest
import torch

import fastdet
from tests import calls
from tests.inputs import assert_identical

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and "cuda" in fastdet.active_backends()), reason="needs a GPU, and a build with nvcc"
)
each_op = pytest.mark.parametrize("name", [*calls.NAMES, "yolox_loss"])
NEVER_WAITING = [*calls.NEVER_WAITING, "yolox_loss"]


class YoloxLossCall(NamedTuple):
    """With its backward pass, whose kernels autograd launches from a thread of its own."""

    tensors: tuple

    def run(self, *tensors):
        *arguments, upstream = tensors or self.tensors
        outputs = [tensor.detach().requires_grad_() for tensor in arguments[:3]]
        total = fastdet.losses.yolox_loss(*outputs, *arguments[3:], use_l1=True).total
        return total.detach(), *torch.autograd.grad(total, outputs, upstream)


def example(name, *, device, seed=0):
    if name != "yolox_loss":
        return calls.example(name, device=device, seed=seed)
    pred_boxes, *others = calls.example("simota_assign", device=device, seed=seed).tensors
    reg = torch.randn(pred_boxes.shape, generator=torch.Generator().manual_seed(seed)).to(device)
    return YoloxLossCall((reg, *others, reg.new_full((), 1 + seed)))


@each_op
def test_a_side_stream_orders_the_kernels(name):
    call = example(name, device="cuda")
    expected, inputs = call.run(), [torch.zeros_like(tensor) for tensor in call.tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would see the zeros
        torch._foreach_copy_(inputs, call.tensors)
        result = call.run(*inputs)
    torch.cuda.synchronize()
    assert_identical(result, expected)


@pytest.mark.parametrize("name", NEVER_WAITING)
def test_a_graph_replays_on_new_inputs(name):
    call = example(name, device="cuda")
    call.run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call.run()
    for seed in 1, 2:
        fresh = example(name, device="cuda", seed=seed)
        torch._foreach_copy_(call.tensors, fresh.tensors)
        graph.replay()
        assert_identical(result, fresh.run())


@pytest.mark.parametrize("name", NEVER_WAITING)
def test_nothing_waits_for_the_device(name):
    call = example(name, device="cuda")
    call.run()  # loading a kernel for the first time may wait
    torch.cuda._sleep(2_000_000_000)
    (busy := torch.cuda.Event()).record()
    call.run()
    assert not busy.query()
    torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        ("simota_assign", 3),
        ("task_aligned_assign", 5),
        ("dynamic_soft_label_assign", 3),
        ("atss_assign", 3),
        ("max_iou_assign", 3),
        ("postprocess", 4),
        ("yolox_loss", 9),  # decoding, SimOTA's 3, the losses' 2, 2 that zero gradients, and the gradients' 1
    ],
)
def test_the_number_of_launches(name, launches):
    call = example(name, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call.run()
        torch.cuda.synchronize()
    assert sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()) == launches


@each_op
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_device_than_the_current_one(name):
    result = example(name, device="cuda:1").run()
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(result, example(name, device="cuda:0").run(), check_device=False)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "model",
    [
        "yolox-nano",
        "yolox-nano-e2e",
        "yolov1-r18",
        "ghm",
        "fsaf",
        "foveabox",
        "vfnet",
        "fcos",
        "atss",
        "ota",
        "faster-rcnn",
        "grid-rcnn",
        "htc",
    ],
)
def test_a_training_step_never_waits(model, precision):
    from fastdet.data.batches import Batch
    from fastdet.engine.learner import Learner
    from fastdet.engine.recipe import choose_recipe

    recipe = choose_recipe(
        {"precision": precision, "clip": 35}, {"size": 128}, images=10**5, val_images=1, is_fine_tuning=False, ranks=1
    )
    options = {} if "yolo" in model else {"backbone": "resnet18"}
    learner = Learner(fastdet.models.build(model, 3, **options), recipe, torch.device("cuda"))
    fields = (
        torch.randint(256, (2, 3, 128, 128), dtype=torch.uint8),
        torch.tensor([[[9.0, 9, 70, 80]]] * 2),
        torch.tensor([[1], [-1]]),
    )
    batch = Batch(*(field.pin_memory() for field in fields))
    if model == "htc":
        masks = torch.ones(2, 1, 16, 16), fields[1], torch.zeros(2, 16, 16)
        batch = batch._replace(masks=fastdet.models.Masks(*(field.pin_memory() for field in masks)))
    learner.step([batch], 1e-4, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = learner.step([batch], 1e-4, 2)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(list(losses.values())).isfinite().all()


def test_a_bad_label_is_a_device_side_assert_that_names_it():
    code = """if True:
        import fastdet, fastdet.scenes, torch
        scene = fastdet.scenes.generate(images=1, size=32, classes=3, boxes=1).to("cuda")
        fastdet.simota_assign(*scene._replace(gt_labels=scene.gt_labels * 0 + 7))
        torch.cuda.synchronize()"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "device-side assert" in run.stderr
    assert "gt_labels holds 7 (image 0, box 0) but pred_cls has 3 classes" in run.stdout


def test_compiled_steps_in_cuda_graphs_learn_as_plain_ones_do(monkeypatch):
    from fastdet.engine.learner import Learner
    from fastdet.models.catalogue import CATALOGUE
    from tests.engine.steps import batch_of, recipe_for
    from tests.engine.test_compiling import small_yolox

    monkeypatch.setitem(CATALOGUE, "small", CATALOGUE["yolox-s"]._replace(make=small_yolox))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("torch._inductor.config.triton.cudagraph_or_error", True)
    results = []
    for is_compiled in False, True:
        torch.manual_seed(0)
        learner = Learner(
            fastdet.models.build("small", 3), recipe_for("small"), torch.device("cuda"), compile=is_compiled
        )
        # Each number of boxes is warmed up, recorded and then replayed.
        losses = [learner.step([batch_of(3), batch_of(40)], 1e-3 / step, step) for step in range(1, 5)]
        results.append((losses, learner.state()))
        learner.close()
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-3)
