"""Assign a scene with the kernels, check the result against the reference, and time both."""

import argparse
import statistics
import sys
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import torch

import fastdet
from fastdet import _C, scenes
from fastdet.reference.near_ties import unexplained_anchors


def median_seconds(assign: Callable[..., fastdet.Assignment], scene: scenes.Scene, rule: str) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.3:
        start = time.perf_counter()
        assign(*scene, candidates=rule)
        if scene.anchors.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(scene: scenes.Scene, rule: str) -> bool:
    """Print one line, and tell whether the kernels were right."""
    result = fastdet.simota_assign(*scene, candidates=rule)
    differing = int((result.gt_index != fastdet.reference.simota_assign(*scene, candidates=rule).gt_index).sum())
    wrong = int(unexplained_anchors(result.gt_index, *scene, candidates=rule).sum()) if differing else 0
    if wrong:
        verdict = f"WRONG at {wrong} anchors"
    else:
        verdict = f"equals the reference but for {differing} near-ties" if differing else "equals the reference"
    ours, theirs = (median_seconds(module.simota_assign, scene, rule) for module in (fastdet, fastdet.reference))
    print(
        f"{scene.anchors.device.type:4} {rule:13} {int(result.num_positives.sum())} positives, {verdict}; "
        f"{ours * 1e3:.3f} ms against {theirs * 1e3:.1f} ms: {theirs / ours:.0f}x faster"
    )
    return not wrong


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fastdet.demo", description=__doc__)
    arrays = ", ".join(scenes.NPZ_ARRAYS)
    parser.add_argument("scene", nargs="?", type=Path, help=f"an .npz with {arrays} (default: a generated scene)")
    path = parser.parse_args(argv).scene
    try:
        scene = scenes.load(path) if path else scenes.generate()
        fastdet.simota_assign(*scene)  # names any array of the wrong shape
    except (OSError, TypeError, ValueError, zipfile.BadZipFile) as error:
        parser.error(f"cannot use {path}: {error}")

    backends = fastdet.active_backends()
    devices = ["cpu", "cuda"] if torch.cuda.is_available() and "cuda" in backends else ["cpu"]
    gpu = torch.cuda.get_device_name() if "cuda" in devices else "no GPU"
    *batch, anchors, classes = scene.pred_cls.shape
    print(f"built for: {_C.built_for}")
    print(f"running on: {backends['cpu']} with {torch.get_num_threads()} threads; {gpu}")
    boxes = int((scene.gt_labels >= 0).sum())
    sizes = f"{batch[0] if batch else 1} images, {anchors} anchors, {classes} classes, {boxes} boxes"
    print(f"{path or 'generated scene'}: {sizes}")
    verdicts = [compare(scene.to(device), rule) for device in devices for rule in ("box_or_center", "center")]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
