"""What the assigners' twins share. Each works on one image's [G, A] tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastdet.contract.assignment import Assignment
from fastdet.contract.common import MAX_COUNT
from fastdet.reference.candidates import targets
from fastdet.reference.iou import box_iou, to_corners

Result = TypeVar("Result", bound=Sequence[Tensor])


@torch.no_grad()
def solve_each_image(problem: Any, result: Result, solve_image: Callable[[Any], Result]) -> Result:
    check_labels(problem.gt_labels, getattr(problem, "pred_cls", None))
    for index, image in each_image(problem):
        for field, value in zip(result, solve_image(image), strict=True):
            is_short_list = field[index].shape != value.shape  # of the positives
            field[index] = pad(value, (0, field.shape[-1] - len(value)), value=-1) if is_short_list else value
    return result


def each_image(problem: Any) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Give each image's index into a result, and its part of the problem."""
    if problem.gt_boxes.dim() == 2:
        yield (), problem
        return
    batched = {
        name: value
        for name, value in problem._asdict().items()
        if isinstance(value, Tensor) and not (name.startswith("anchor") and value.dim() == 2)
    }
    for image in range(len(problem.gt_boxes)):
        yield (image,), problem._replace(**{name: value[image] for name, value in batched.items()})


def ground_truth(image: Any) -> tuple[Tensor, Tensor]:
    """Give the boxes' corners and centres: all NaN for one that takes no part."""
    gt_boxes = image.gt_boxes.float().where(image.gt_labels[:, None] >= 0, torch.nan)
    return targets(gt_boxes, getattr(image, "gt_centers", None), image.box_format)


def pooled_iou(corners: Tensor, boxes: Tensor, pool: Tensor | None, box_format: str) -> tuple[Tensor, Tensor]:
    """Tell which anchors are in the pool with a finite box, and give their IoUs; the others' are 0."""
    boxes = to_corners(boxes.float(), box_format)
    usable = boxes.isfinite().all(-1) if pool is None else boxes.isfinite().all(-1) & pool
    return usable, box_iou(corners, boxes).nan_to_num(0).where(usable, 0)


def distances(points: Tensor, centers: Tensor) -> Tensor:  # [A, 2], [G, 2] -> [G, A]
    return (points - centers[:, None]).square().sum(-1).sqrt()


def label_scores(image: Any) -> Tensor:  # [G, A]
    return pad(image.pred_cls.float(), (0, 1)).T[image.gt_labels.long().clamp(min=-1)]  # padding reads the added 0


def highest_box(values: Tensor, allowed: Tensor) -> Tensor:  # [G, A] bool
    """Mark each anchor's allowed box with the highest value; of equals, the first."""
    highest = pad(values.where(allowed, -torch.inf), (0, 0, 1, 0), value=-torch.inf).amax(0)
    is_highest = allowed & (values == highest)
    return is_highest & (is_highest.cumsum(0) == 1)


def index_of(marked: Tensor) -> Tensor:  # [G, A] bool -> [A]
    """Give each anchor's last marked box, or -1."""
    boxes = torch.arange(len(marked), device=marked.device)[:, None]
    return pad(boxes.where(marked, -1), (0, 0, 1, 0), value=-1).amax(0)


def assignment_of(image: Any, gt_index: Tensor, iou: Tensor) -> Assignment:
    # Index -1 picks the row that is appended for the background.
    labels = pad(image.gt_labels.long(), (0, 1), value=-1)[gt_index]
    boxes = pad(image.gt_boxes.float(), (0, 0, 0, 1))[gt_index]
    foreground = gt_index >= 0
    return Assignment(gt_index, labels, iou, foreground, boxes, foreground.sum(), foreground.nonzero().flatten())


def check_labels(labels: Tensor, pred_cls: Tensor | None, *, waits: bool = True) -> None:
    """Unless it `waits`, a bad label on a GPU is a device-side assert."""
    source, classes = ("the limit is", MAX_COUNT) if pred_cls is None else ("pred_cls has", pred_cls.shape[-1])
    bad = ~((labels < 0) | ((labels.long() < classes) & (labels == labels.long())))
    rule = "labels are whole numbers from 0, below the class count, or negative for padding"
    if labels.is_meta or (not waits and (labels.is_cuda or torch.compiler.is_compiling())):
        torch._assert_async(~bad.any(), f"a label is not one of the classes; {rule}")
    elif bad.any():
        raise ValueError(f"gt_labels holds {labels[bad][0].item():.15g} but {source} {classes} classes; {rule}")
