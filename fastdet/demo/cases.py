"""The calls that the demo checks: every op, on inputs taken from one scene."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastdet
from fastdet import reference, scenes
from fastdet.contract.iou import IOU_KINDS
from fastdet.contract.yolox_loss import HeadOutputs, YoloxTargets
from fastdet.demo import agreement
from fastdet.ops import focal, yolox_loss
from fastdet.reference import focal as reference_focal
from fastdet.reference import yolox_loss as reference_yolox
from fastdet.scenes import Scene


class Case(NamedTuple):
    title: str
    op: Callable[..., Any]
    twin: Callable[..., Any]
    tensors: tuple[Tensor | None, ...]  # on the CPU; the positional arguments of both
    check: Callable[[Any, Any], int | None]  # of the two results; may give a count of near-ties


def simota_cases(scene: Scene) -> Iterator[Case]:
    for rule in "box_or_center", "center":
        yield _assigner("simota_assign", rule, scene, candidates=rule)


def all_cases(scene: Scene) -> Iterator[Case]:
    """The scene has a batch dimension."""
    scene = scene._replace(pred_obj=scene.pred_obj.reshape(scene.pred_cls.shape[:2]))
    for cases in simota_cases, _assigner_cases, _pair_cases, _nms_cases, _postprocess_cases, _loss_cases, _yolox_cases:
        yield from cases(scene)


def _case(
    name: str,
    variant: str,
    tensors: tuple[Tensor | None, ...],
    check: Callable[[Any, Any], int | None] = agreement.check_identical,
    **options: Any,
) -> Case:
    op, twin = (functools.partial(getattr(module, name), **options) for module in (fastdet, reference))
    return Case(f"{name} {variant}".strip(), op, twin, tensors, check)


def _assigner(name: str, variant: str, tensors: tuple[Tensor, ...], **options: Any) -> Case:
    check = functools.partial(agreement.check_assignment, name, arguments=tensors, options=options)
    return _case(name, variant, tensors, check, **options)


def _with_gradients(case: Case, inputs: int) -> Case:
    """Also compare the gradients of the first `inputs` tensors."""

    def run(function: Callable[..., Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in tensors[:inputs]]
        value = function(*leaves, *tensors[inputs:])
        # Uneven, so that a gradient which ignores its weight is wrong; and exact, so that devices agree on it.
        weights = torch.arange(value.shape[-1], device=value.device) % 4 / 4 + 0.25
        return value.detach(), *torch.autograd.grad(value, leaves, weights.to(value.dtype).expand_as(value))

    op, twin = (functools.partial(run, function) for function in (case.op, case.twin))
    return Case(f"{case.title}, gradients", op, twin, case.tensors, agreement.check_rounded)


def _assigner_cases(scene: Scene) -> Iterator[Case]:
    narrow = scene._replace(pred_cls=scene.pred_cls.bfloat16().mT.contiguous().mT, pred_obj=scene.pred_obj.bfloat16())
    yield _assigner("simota_assign", "bfloat16, strided", narrow)
    truth = scene.gt_boxes, scene.gt_labels
    predicted = scene.pred_boxes, scene.pred_cls, scene.anchors, *truth
    yield _assigner("task_aligned_assign", "", predicted)
    yield _assigner("task_aligned_assign", "one to one", predicted, final_topk=1)
    yield _assigner("dynamic_soft_label_assign", "", predicted)
    anchored = scenes.anchor_boxes(scene.anchors), *truth
    yield _assigner("atss_assign", "", anchored, level_sizes=scenes.level_sizes(scene.anchors))
    yield _assigner("max_iou_assign", "", anchored)
    two_images = scene.pred_boxes[:2], scene.pred_cls[:2], scene.anchors, scene.gt_boxes[:2], scene.gt_labels[:2]
    yield _assigner("ota_assign", "", two_images)


def _pair_cases(scene: Scene) -> Iterator[Case]:
    gt_boxes, pred_boxes = scene.gt_boxes[:2].float(), scene.pred_boxes[:2].float()
    for kind in IOU_KINDS:
        case = _case("box_iou", kind, (gt_boxes, pred_boxes), kind=kind)
        if kind != "ciou":  # each back end has its own arctangent
            yield case
        yield _with_gradients(case, inputs=2)
    neighbours = pred_boxes.double(), pred_boxes.double().roll(1, dims=1)
    yield _with_gradients(_case("box_iou", "aligned, float64", neighbours, kind="giou", aligned=True), inputs=2)
    yield _case("candidate_masks", "", (scene.anchors, scene.gt_boxes))
    iou = reference.box_iou(scene.gt_boxes, scene.pred_boxes)
    yield _case("dynamic_k_match", "", (-iou - scene.pred_obj[:, None].float().sigmoid(), iou))


def _nms_cases(scene: Scene) -> Iterator[Case]:
    best_logits, labels = scene.pred_cls.flatten(0, 1).float().max(-1)
    scores = best_logits.sigmoid() * scene.pred_obj.flatten().float().sigmoid()

    def best(count: int) -> tuple[Tensor, Tensor, Tensor]:
        index = scores.topk(min(count, len(scores))).indices.sort().values
        return scene.pred_boxes.flatten(0, 1)[index], scores[index], labels[index]

    # A GPU takes 1,024 boxes at a time, and sorts in another way past 24,576.
    few, some, many = best(1000), best(3000), best(25000)
    yield _case("nms", f"{len(some[0])} boxes", some[:2], iou_threshold=0.65)
    yield _case("nms", f"{len(many[0])} boxes", many[:2], iou_threshold=0.1)
    yield _case("nms", "diou", some[:2], iou_threshold=0.5, kind="diou")
    yield _case("batched_nms", "", some, iou_threshold=0.45)
    for method in "gaussian", "linear":
        yield _case("soft_nms", method, few[:2], agreement.check_soft_nms, method=method)


def _postprocess_cases(scene: Scene) -> Iterator[Case]:
    predictions = scene.pred_boxes, scene.pred_cls, scene.pred_obj
    yield _case("postprocess", "", predictions, from_logits=True)
    yield _case("postprocess", "multi-label", predictions, from_logits=True, multi_label=True, score_threshold=0.001)
    one_image = tuple(tensor[:1] for tensor in predictions)
    yield _case("postprocess", "uncapped", one_image, from_logits=True, max_detections=None)


def _loss_cases(scene: Scene) -> Iterator[Case]:
    assigned = reference.simota_assign(*scene)
    for title, quality, gamma in ("focal_loss", None, 2.0), ("varifocal_loss", assigned.iou[:2], 1.5):
        options = {"hit_weight": 0.25, "miss_weight": 0.75, "gamma": gamma}
        op, twin = (functools.partial(module.focal_sums, **options) for module in (focal, reference_focal))
        tensors = scene.pred_cls[:2].float(), assigned.labels[:2], quality
        yield _with_gradients(Case(title, op, twin, tensors, agreement.check_identical), inputs=1)


def _yolox_cases(scene: Scene) -> Iterator[Case]:
    anchors, assigned = scene.anchors.float(), reference.simota_assign(*scene)
    reg = reference_yolox.encode_yolox(scene.pred_boxes.float(), anchors).nan_to_num(0, 0, 0)
    decoders = yolox_loss.decode_yolox, reference_yolox.decode_yolox
    yield Case("decode_yolox", *decoders, (reg, anchors), agreement.check_rounded)

    def losses(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> Tensor:
        targets = YoloxTargets._make([*tensors[3:-1], "xyxy", "iou_squared", 5.0, True])
        return torch.stack(function(HeadOutputs(*tensors[:3]), targets, tensors[-1])[:5])

    op, twin = (functools.partial(losses, module.yolox_losses) for module in (yolox_loss, reference_yolox))
    outputs = reg, scene.pred_cls.float(), scene.pred_obj.float()
    targets = anchors, assigned.positive_index, assigned.labels, assigned.iou, assigned.boxes, assigned.num_positives
    yield _with_gradients(Case("yolox_loss", op, twin, (*outputs, *targets), agreement.check_rounded), inputs=3)
