"""The ops as torch sees them."""

import inspect
import multiprocessing
import os
import re
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import fastdet
from fastdet import backends, scenes
from tests import calls
from tests.inputs import assert_identical, random_boxes

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]

pytestmark = pytest.mark.slow
each_op = pytest.mark.parametrize("name", calls.NAMES)
each_device = pytest.mark.parametrize("device", DEVICES)


def with_gradients(tensors):
    return [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in tensors]


@pytest.mark.parametrize("name", fastdet.reference.__all__)
def test_the_reference_has_the_same_signature(name):
    assert inspect.signature(getattr(fastdet, name)) == inspect.signature(getattr(fastdet.reference, name))


@each_op
@each_device
def test_opcheck(name, device):
    call = calls.example(name, device=device)
    outcomes = torch.library.opcheck(call.op, (*with_gradients(call.tensors), *call.op_arguments))
    assert set(outcomes.values()) == {"SUCCESS"}


@each_device
def test_opcheck_of_the_iou_gradient(device):
    tensors = (tensor.to(device) for tensor in (torch.randn(2, 3, 5), random_boxes(3), random_boxes(2, 5)))
    outcomes = torch.library.opcheck(torch.ops.fastdet.box_iou_backward, (*tensors, "ciou", False, "xywh", True))
    assert set(outcomes.values()) == {"SUCCESS"}


@each_op
@each_device
def test_one_compiled_graph_serves_every_size(name, device):
    torch.compiler.reset()
    first, second = calls.example(name, device=device), calls.example(name, device=device, boxes=40, size=128)
    compiled = torch.compile(lambda *tensors: first.run(*tensors), fullgraph=True, dynamic=True)
    assert_identical(compiled(*first.tensors), first.run())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_identical(compiled(*second.tensors), second.run())


@each_device
def test_a_compiled_training_step(device):
    def loss(pred_boxes, pred_cls, pred_obj, gt_boxes, gt_labels):
        anchors = fastdet.anchor_grid((96, 96), device=device)
        result = fastdet.simota_assign(pred_boxes, pred_cls, pred_obj, anchors, gt_boxes, gt_labels)
        giou = fastdet.box_iou(pred_boxes, result.boxes, kind="giou", aligned=True)
        return ((1 - giou) * result.foreground).sum() / result.num_positives.sum()

    scene = scenes.generate(images=2, size=96, classes=3, boxes=4).to(device)
    arguments = scene.pred_boxes.requires_grad_(), *scene[1:3], list(scene.gt_boxes), list(scene.gt_labels)
    eager, compiled = (
        torch.autograd.grad(step(*arguments), arguments[0]) for step in (loss, torch.compile(loss, fullgraph=True))
    )
    torch.testing.assert_close(compiled, eager)
    assert eager[0].any()


@each_op
@each_device
def test_autocast_and_inference_mode_change_nothing(name, device):
    call = calls.example(name, device=device)
    expected = call.run()
    with torch.autocast(device, dtype=torch.bfloat16):
        assert_identical(call.run(), expected)
    with torch.inference_mode():
        assert_identical(call.run(*(tensor.clone() for tensor in call.tensors)), expected)


@each_op
def test_only_iou_has_a_gradient(name):
    call = calls.example(name)
    assert {field.requires_grad for field in tree_leaves(call.run(*with_gradients(call.tensors)))} == {
        name == "box_iou"
    }


@each_op
def test_lazily_negated_views_are_read_by_value(name):
    call = calls.example(name)
    assert_identical(call.run(*(torch._neg_view(-tensor) for tensor in call.tensors)), call.run())


def test_batched_gradients():
    boxes, labels = random_boxes(3), torch.tensor([0, -1, 3])
    for run in (lambda x: fastdet.box_iou(x + 1, boxes)), (lambda x: fastdet.losses.focal_loss(x / 50, labels)):
        torch.testing.assert_close(
            *(torch.autograd.functional.jacobian(run, boxes, vectorize=way) for way in (True, False))
        )


def under_a_dispatch_mode(run, tensors):
    return make_fx(run)(*tensors).code


def under_a_function_mode(run, tensors):
    seen = []

    class Record(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(str(function))
            return function(*arguments, **options or {})

    with Record():
        run(*tensors)
    return " ".join(seen)


def under_the_tracer(run, tensors):
    return str(torch.jit.trace(run, tensors, check_trace=False).graph)


def under_the_profiler(run, tensors):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(*tensors)
    return " ".join(event.name for event in profile.events())


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("watch", [under_a_dispatch_mode, under_a_function_mode, under_the_tracer, under_the_profiler])
def test_whatever_watches_ops_sees_them(watch):
    call = calls.example("box_iou")
    assert re.search("fastdet(.|::)box_iou", watch(lambda a, b: call.run(a, b), call.tensors))


@pytest.mark.parametrize("name", calls.NEVER_WAITING)
def test_meta_tensors_give_the_shapes(name):
    call = calls.example(name)
    results = call.run(*(tensor.to("meta") for tensor in call.tensors)), call.run()
    on_meta, on_cpu = ([(field.shape, field.dtype) for field in tree_leaves(result)] for result in results)
    assert on_meta == on_cpu


def run_all(examples):
    torch.set_num_threads(2)
    return [call.run() for call in examples]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start, set_threads):
    # Large enough for threads: after a fork, those of the parent's OpenMP pool are gone.
    examples = [calls.example(name, boxes=120, size=256) for name in calls.NAMES]
    set_threads(2)
    expected = run_all(examples)
    context = multiprocessing.get_context(start)
    loader = torch.utils.data.DataLoader(
        examples,
        batch_size=len(examples),
        collate_fn=run_all,
        num_workers=1,
        multiprocessing_context=context,
        timeout=120,
    )
    assert_identical(next(iter(loader)), expected)


@each_op
def test_a_device_without_kernels_runs_the_reference_and_warns_once(name, use_kernels):
    call = calls.example(name)
    expected = call.run()
    use_kernels("cpu", None)
    backends.warn_of_reference.cache_clear()
    with pytest.warns(UserWarning, match="no kernels for cpu") as caught:
        results = call.run(), call.run(*with_gradients(call.tensors))
    assert len(caught) == 1
    compare = torch.testing.assert_close if name == "task_aligned_assign" else assert_identical  # it has arctangents
    compare(results, (expected, expected))


@pytest.mark.filterwarnings("ignore:fastdet runs")
def test_a_device_without_kernels_has_gradients(use_kernels):
    call = calls.example("box_iou")
    boxes = with_gradients(call.tensors)
    expected = torch.autograd.grad(call.run(*boxes).sum(), boxes)
    use_kernels("cpu", None)
    torch.testing.assert_close(torch.autograd.grad(call.run(*boxes).sum(), boxes), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_and_function_transforms():
    a, b = random_boxes(3, size=5) + torch.tensor([0, 0, 5, 5]), random_boxes(4, size=5)

    def total(boxes):
        return fastdet.box_iou(boxes, b, kind="giou").sum()

    (expected,) = torch.autograd.grad(total(leaf := a.clone().requires_grad_()), leaf)
    compiled = torch.compile(torch.func.grad(total), fullgraph=True, backend="aot_eager")
    for transformed in torch.func.jacfwd(total), torch.func.grad(total), compiled:
        torch.testing.assert_close(transformed(a), expected)
    with torch.autograd.forward_ad.dual_level():
        dual = total(torch.autograd.forward_ad.make_dual(a, a))
        torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, (expected * a).sum())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_small_job_leaves_torchs_threads_running(set_threads):
    set_threads(4)
    scene, large = scenes.generate(images=2, size=96, boxes=40), torch.zeros(1 << 20)
    large.add_(1)
    before = set(os.listdir("/proc/self/task"))
    for _ in range(3):
        fastdet.simota_assign(*scene)
        large.add_(1)
    assert set(os.listdir("/proc/self/task")) <= before


def test_opcheck_of_uncapped_postprocess():
    call = calls.example("postprocess")
    arguments = *call.tensors, *call.op_arguments[:3], None, *call.op_arguments[4:]
    assert set(torch.library.opcheck(torch.ops.fastdet.postprocess_uncapped, arguments).values()) == {"SUCCESS"}


@each_device
def test_compiled_suppression_with_no_one_or_many_survivors(device):
    def detect(boxes, scores):
        passing = scores > 0.5
        some = boxes[passing], scores[passing]
        kept = fastdet.nms(*some, 0.5), fastdet.batched_nms(*some, some[1].round().long(), 0.5)
        soft, new_scores = fastdet.soft_nms(boxes, scores, min_score=0.5)
        options = {"from_logits": False, "score_threshold": 0.5}
        found = [fastdet.postprocess(boxes, scores[:, None], max_detections=cap, **options) for cap in (5, None)]
        return [some[0][index] for index in kept], boxes[soft] + new_scores[:, None], [f.scores * 2 for f in found]

    torch.compiler.reset()
    compiled, boxes = torch.compile(detect, fullgraph=True), random_boxes(30, size=1000).to(device)
    for survivors in 20, 1, 0:
        scores = (torch.arange(30, device=device) < survivors) * 0.75
        expected = detect(boxes, scores)
        assert min(survivors, 2) == min(len(expected[1]), 2)
        with torch.compiler.set_stance("default" if survivors == 20 else "fail_on_recompile"):
            assert_identical(compiled(boxes, scores), expected)


def test_compiled_ops_take_sizes_that_depend_on_the_data():
    def chain(pred_boxes, pred_cls, pred_obj, anchors, gt_boxes, gt_labels):
        real, confident = gt_labels > 0, pred_obj > -5
        result = fastdet.simota_assign(pred_boxes, pred_cls, pred_obj, anchors, gt_boxes[real], gt_labels[real])
        iou = fastdet.box_iou(pred_boxes[result.foreground], result.boxes[result.foreground], aligned=True)
        boxes, scores = pred_boxes[confident], pred_obj[confident].sigmoid()
        kept = fastdet.nms(boxes, scores, 0.7)
        found = fastdet.postprocess(boxes, pred_cls[confident], from_logits=True)
        return iou, fastdet.nms(boxes[kept], scores[kept], 0.3), fastdet.soft_nms(boxes[kept], scores[kept]), found

    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in 96, 128:
        scene = scenes.generate(images=1, size=size, classes=3, boxes=6)
        image = [tensor if tensor is scene.anchors else tensor[0] for tensor in scene]
        assert_identical(compiled(*image), chain(*image))
