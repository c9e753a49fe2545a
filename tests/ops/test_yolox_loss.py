import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdet
from fastdet import scenes
from fastdet.contract.yolox_loss import BOX_LOSSES, HeadOutputs, YoloxTargets
from fastdet.ops.yolox_loss import decode_yolox, yolox_losses
from fastdet.reference import yolox_loss as reference
from tests.inputs import BOX_FORMATS, SEEDS, assert_identical, from_corners


def example(seed=0, *, classes=3, boxes=4, size=96, box_format="xyxy", box_loss="iou_squared", decoded=False):
    """Give the outputs, the targets and the counts."""
    scene = scenes.generate(images=2, size=size, classes=classes, boxes=boxes, seed=seed)
    reg = torch.randn(scene.pred_boxes.shape, generator=torch.Generator().manual_seed(seed)) * 0.7
    predicted = reference.decode_yolox(reg, scene.anchors, box_format=box_format)
    truth = from_corners(scene.gt_boxes, box_format), scene.gt_labels
    assignment = fastdet.reference.simota_assign(predicted, *scene[1:4], *truth, box_format=box_format)
    outputs = HeadOutputs(reg, scene.pred_cls, scene.pred_obj)
    if decoded:
        centred = reference.decode_yolox(reg, scene.anchors, box_format="cxcywh")
        outputs = HeadOutputs(reg, decoded=torch.cat([centred, scene.pred_obj[..., None], scene.pred_cls], -1))
    return (
        outputs,
        YoloxTargets.of(assignment, scene.anchors, box_format, box_loss, 5.0, True),
        assignment.num_positives,
    )


def with_gradients(function, weights=(1.0, 0.5, -2.0, 3.0, 0.25)):
    def run(*arguments):
        outputs = HeadOutputs(*(None if t is None else t.detach().requires_grad_() for t in arguments[:4]))
        losses = function(outputs, YoloxTargets(*arguments[4:-1]), arguments[-1])
        total = sum(weight * loss for weight, loss in zip(weights, losses, strict=False) if weight)
        given = [output for output in outputs if output is not None]
        return torch.stack(losses).detach(), torch.autograd.grad(total, given, materialize_grads=True)

    return run


def compare(backend, outputs, targets, counts, **options):
    actual = backend(with_gradients(yolox_losses, **options), *outputs, *targets, counts)
    expected = with_gradients(reference.yolox_losses, **options)(*outputs, *targets, counts)
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-4, atol=1e-5)
    return actual


@given(SEEDS, st.sampled_from([1, 3, 8, 81]), BOX_FORMATS, st.sampled_from(BOX_LOSSES), st.booleans(), st.booleans())
def test_it_equals_the_twin(backend, seed, classes, box_format, box_loss, decoded, use_l1):
    outputs, targets, counts = example(seed, classes=classes, box_format=box_format, box_loss=box_loss, decoded=decoded)
    if decoded and not use_l1:
        outputs = outputs._replace(reg=None)
    compare(backend, outputs, targets._replace(use_l1=use_l1), counts)


@pytest.mark.parametrize("sizes", [{"boxes": 0}, {"boxes": 60, "size": 160}, {"classes": 300}])
def test_no_boxes_many_boxes_and_many_classes(backend, sizes):
    compare(backend, *example(**sizes))


@pytest.mark.parametrize("part", range(5))
def test_each_loss_has_its_own_gradient(backend, part):
    compare(backend, *example(), weights=[float(index == part) for index in range(5)])


def test_no_images(backend):
    outputs, targets, counts = example()
    outputs, fields = (tensor[:0] for tensor in outputs[:3]), (tensor[:0] for tensor in targets[1:5])
    losses, _ = compare(
        backend, HeadOutputs(*outputs), YoloxTargets(targets.anchors, *fields, *targets[5:]), counts[:0]
    )
    assert losses.tolist() == [0, 0, 0, 0, 0, 1]


def test_any_layout_and_two_strides_a_cell(backend):
    outputs, targets, counts = example()
    joined = torch.cat([outputs.reg, outputs.obj[..., None], outputs.cls], -1).mT.contiguous().mT
    anchors = torch.cat([targets.anchors, 1.5 * targets.anchors[:, 2:]], 1)
    sliced = HeadOutputs(joined[..., :4], joined[..., 5:], joined[..., 4:5])
    compare(backend, sliced, targets._replace(anchors=anchors), counts)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("scale", [1e-5, 1.0, 3e6, math.inf])  # float16's denormals, and its overflow
def test_gradients_are_rounded_as_torch_would(backend, dtype, scale):
    outputs, targets, counts = example()
    narrow, run = [tensor.to(dtype) for tensor in outputs[:3]], with_gradients(yolox_losses, [scale])
    losses, gradients = backend(run, *narrow, None, *targets, counts)
    wide_losses, wide_gradients = backend(run, *(tensor.float() for tensor in narrow), None, *targets, counts)
    assert_identical(losses, wide_losses)
    torch.testing.assert_close(gradients, [own.to(dtype) for own in wide_gradients], rtol=0, atol=0, equal_nan=True)


def test_a_certain_logit_costs_nothing_and_nan_shows(backend):
    outputs, targets, counts = example()
    outputs = outputs._replace(obj=torch.where(targets.labels >= 0, math.inf, -math.inf))
    assert compare(backend, outputs, targets, counts)[0][2] < 1e-8
    outputs.obj[0, 0] = math.nan
    assert backend(with_gradients(yolox_losses), *outputs, *targets, counts)[0][0].isnan()


def test_indices_and_labels_out_of_range_are_never_followed(backend):
    outputs, targets, counts = example()
    expected = backend(with_gradients(yolox_losses), *outputs, *targets, counts)
    beyond = targets.positive_index.where(targets.positive_index >= 0, targets.labels.shape[1])
    assert_identical(
        backend(with_gradients(yolox_losses), *outputs, *targets._replace(positive_index=beyond), counts), expected
    )
    compare(backend, outputs, targets._replace(labels=targets.labels * 2**20), counts)


def test_the_result_does_not_depend_on_the_threads(set_threads):
    outputs, targets, counts = example(boxes=30)
    results = []
    for threads in 1, 3:
        set_threads(threads)
        results.append(with_gradients(yolox_losses)(*outputs, *targets, counts))
    assert_identical(*results)


@given(
    SEEDS, st.integers(0, 300), BOX_FORMATS, st.sampled_from([torch.float32, torch.bfloat16]), st.sampled_from([3, 4])
)
def test_decoding_equals_the_twin(backend, seed, count, box_format, dtype, columns):
    random = torch.Generator().manual_seed(seed)
    reg = torch.randn(2, count, 5, generator=random).to(dtype)[..., 1:]
    anchors = torch.rand(count, columns, generator=random) * 32 + 1
    expected = reference.decode_yolox(reg, anchors, box_format=box_format)
    torch.testing.assert_close(
        backend(decode_yolox, reg, anchors, box_format=box_format), expected, rtol=1e-6, atol=1e-4
    )


def test_decoding_has_the_twins_gradients():
    outputs, targets, _ = example()
    tensors = outputs.reg.requires_grad_(), targets.anchors.clone().requires_grad_()
    gradients = (
        torch.autograd.grad(decode(*tensors).square().sum(), tensors)
        for decode in (decode_yolox, reference.decode_yolox)
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("way", ["no kernels", "second derivative", "forward mode"])
def test_what_the_kernels_cannot_do_goes_through_the_twin(use_kernels, recwarn, way):
    outputs, targets, counts = example()

    def derivative(function):
        def total(reg):
            return function(outputs._replace(reg=reg), targets, counts)[0]

        if way == "forward mode":
            return torch.func.jvp(total, (outputs.reg,), (torch.ones_like(outputs.reg),))[1]
        reg = outputs.reg.clone().requires_grad_()
        (first,) = torch.autograd.grad(total(reg), reg, create_graph=way == "second derivative")
        return torch.autograd.grad(first.square().sum(), reg)[0] if first.requires_grad else first

    if way == "no kernels":
        use_kernels("cpu", None)
    expected = derivative(reference.yolox_losses)
    assert expected.abs().sum() > 0
    torch.testing.assert_close(derivative(yolox_losses), expected)


@pytest.mark.slow
@pytest.mark.parametrize("decoded", [False, True])
def test_the_registrations_pass_opcheck(decoded):
    outputs, targets, counts = example(decoded=decoded)
    outputs = [None if tensor is None else tensor.requires_grad_() for tensor in outputs]
    torch.library.opcheck(torch.ops.fastdet.yolox_loss, (*outputs, *targets, counts))
    torch.library.opcheck(torch.ops.fastdet.decode_yolox, (outputs[0], targets.anchors, "xywh"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cls": torch.ones(2, 100, 3)}, "pred_cls has shape"),
        ({"reg": torch.ones(1, 189, 4)}, "pred_reg has shape"),
        ({"obj": None}, "give pred_reg, pred_cls and pred_obj"),
        ({"cls": None, "obj": None, "decoded": torch.ones(2, 189, 4)}, "decoded has shape"),
        ({"labels": torch.ones(2, 5)}, "labels has shape"),
        ({"positive_index": torch.ones(1, 5)}, "positive_index has shape"),
        ({"anchors": torch.ones(5, 3)}, "anchors has 5"),
    ],
)
def test_the_error_names_the_cause(change, message):
    *records, counts = example()
    changed = (own._replace(**{name: change[name] for name in change.keys() & own._fields}) for own in records)
    with pytest.raises(ValueError, match=message):
        yolox_losses(*changed, counts)
