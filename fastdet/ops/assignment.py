"""What the assigners' ops share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_type_hints

from torch import Tensor

from fastdet.backends import launcher
from fastdet.contract.assignment import Assignment
from fastdet.contract.common import BOX_FORMATS, MAX_COUNT
from fastdet.contract.task_aligned import AlignedAssignment
from fastdet.ops.library import register

Problem = TypeVar("Problem")
Result = TypeVar("Result", bound=Sequence[Tensor])

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    str: "str",
    bool: "bool",
    int: "int",
    int | None: "int?",
    list[int]: "SymInt[]",
    float: "float",
    float | None: "float?",
}


def register_assigner(
    name: str,
    problem_type: type[Problem],
    allocate: Callable[[Problem], Result],
    solve: Callable[[Problem], Result],
    fields: Callable[[Problem, Result], tuple[Any, ...]],
) -> Callable[..., Any]:
    """Define an op whose arguments are the problem's. `fields` gives those of its struct in csrc/core/backend.h."""

    def run(*arguments: Any) -> Result:
        problem = problem_type(*arguments)
        if not (launch := launcher(arguments[0].device, name)):
            return solve(problem)
        result = allocate(problem)
        launch(*fields(problem, result))
        return result

    inputs = (f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in get_type_hints(problem_type).items())
    outputs = ("Tensor" for _ in get_type_hints(allocate)["return"]._fields)
    return register(
        f"{name}({', '.join(inputs)}) -> ({', '.join(outputs)})",
        run=run,
        fake=lambda *arguments: tuple(allocate(problem_type(*arguments))),
    )


def problem_fields(
    boxes: Tensor,
    pred_cls: Tensor | None,
    anchors: Tensor | None,
    valid: Tensor | None,
    gt_boxes: Tensor,
    gt_labels: Tensor,
    gt_centers: Tensor | None,
    box_format: str,
    topk: int,
) -> tuple[Any, ...]:
    classes = MAX_COUNT if pred_cls is None else pred_cls.shape[-1]
    options = BOX_FORMATS[box_format], classes, min(topk, boxes.shape[-2])
    return boxes, pred_cls, anchors, valid, gt_boxes, gt_labels, gt_centers, *options


def assignment_fields(result: Assignment | AlignedAssignment) -> tuple[Any, ...]:
    gt_index, labels, iou, foreground, boxes, num_positives, positive_index = result[:7]
    return positive_index.shape[-1], gt_index, iou, foreground, labels, boxes, num_positives, positive_index
