"""Every assigner behind one call on a scene, and the check of its result."""

import fastdet
from fastdet import reference
from fastdet.demo.agreement import NEAR_TIE_PROOFS, check_assignment
from fastdet.scenes import anchor_boxes, level_sizes

NAMES = ["simota_assign", "task_aligned_assign", "dynamic_soft_label_assign", "atss_assign", "max_iou_assign"]


def call_on(name, scene):
    """Give the assigner's arguments and options."""
    if name == "simota_assign":
        return tuple(scene), {}
    if name in NEAR_TIE_PROOFS:
        return (*scene[:2], *scene[3:]), {}
    options = {"level_sizes": level_sizes(scene.anchors)} if name == "atss_assign" else {}
    return (anchor_boxes(scene.anchors), *scene[4:]), options


def run(name, scene, backend=lambda op, *arguments, **options: op(*arguments, **options), module=fastdet):
    arguments, options = call_on(name, scene)
    return backend(getattr(module, name), *arguments, **options)


def assert_right(name, result, *arguments, **options):
    """Equal to the reference in every field, but for proven near-ties."""
    check_assignment(name, result, getattr(reference, name)(*arguments, **options), arguments, options)


def check_scene(name, scene, backend, **changes):
    arguments, options = call_on(name, scene)
    result = backend(getattr(fastdet, name), *arguments, **options | changes)
    assert_right(name, result, *arguments, **options | changes)
    return result
