"""COCO's metrics of boxes and masks, by hotcoco."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import hotcoco
import numpy as np
from numpy.typing import NDArray

from fastdet.data.dataset import Dataset, Results
from fastdet.data.masks import Rle, as_rle


class ClassScore(NamedTuple):
    name: str
    objects: int
    detections: int
    ap: float | None  # None without objects
    ap50: float | None
    precision: NDArray[np.float64]  # [101], at IoU 0.5 and each recall from 0 to 1
    mask_ap: float | None = None


class Threshold(NamedTuple):
    """The score from which to keep detections for the best F1, over all classes at IoU 0.5."""

    score: float
    f1: float
    precision: float
    recall: float


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float | None]  # AP, AP50, ..., and with masks mask_AP, ...; None where there are no such objects
    classes: list[ClassScore]
    best_threshold: Threshold | None  # None if nothing was found
    images: int
    _scorer: hotcoco.COCOeval = dataclasses.field(repr=False)

    def confusion(self) -> NDArray[np.int64]:
        """Count true against predicted classes, then the background, at IoU 0.5 and the best threshold."""
        lowest = self.best_threshold.score if self.best_threshold else None
        return np.array(self._scorer.confusion_matrix(min_score=lowest)["matrix"], np.int64)

    def as_json(self) -> dict[str, Any]:
        per_class = [
            {"name": own.name, "objects": own.objects, "detections": own.detections, "AP": own.ap, "AP50": own.ap50}
            | ({"mask_AP": own.mask_ap} if "mask_AP" in self.metrics else {})
            for own in self.classes
        ]
        best = self.best_threshold and self.best_threshold._asdict()
        return {**self.metrics, "images": self.images, "best_threshold": best, "classes": per_class}


def score(dataset: Dataset, results: Results, max_detections: int = 100) -> Evaluation:
    """As in COCO, the limit is for each image and class."""
    objects, classes = dataset.objects, len(dataset.class_names)
    truth = _truth(dataset, np.zeros_like(dataset.sizes), objects.is_crowd)
    scorer = hotcoco.COCOeval(
        truth, truth.load_res(np.column_stack([results.image, results.boxes, results.scores, results.label])), "bbox"
    )
    metrics, precision = _metrics(scorer, max_detections)
    counts = (
        np.bincount(labels, minlength=classes).tolist() for labels in (objects.label[~objects.is_crowd], results.label)
    )
    per_class = [
        ClassScore(name, true, found, _mean(curves), _mean(curves[0]), curves[0].clip(0))
        for name, true, found, curves in zip(dataset.class_names, *counts, precision, strict=True)
    ]
    if results.masks is not None and dataset.has_mask.any():
        of_masks, precision = _metrics(_mask_scorer(dataset, results, results.masks), max_detections)
        metrics |= {f"mask_{name}": value for name, value in of_masks.items()}
        per_class = [own._replace(mask_ap=_mean(curves)) for own, curves in zip(per_class, precision, strict=True)]
    best = _best_threshold(scorer, results, sum(own.objects for own in per_class))
    return Evaluation(metrics, per_class, best, len(dataset.image_ids), scorer)


def _truth(
    dataset: Dataset, sizes: NDArray[np.float64], is_crowd: NDArray[np.bool_], masks: Any = None
) -> hotcoco.COCO:
    objects, sides = dataset.objects, sizes.round().astype(int).tolist()
    return hotcoco.COCO.from_arrays(
        [{"id": index, "width": width, "height": height} for index, (width, height) in enumerate(sides)],
        [{"id": label, "name": str(label)} for label in range(len(dataset.class_names))],
        objects.image,
        objects.label,
        objects.boxes,
        area=objects.area,
        iscrowd=is_crowd,
        segmentation=masks,
    )


def _mask_scorer(dataset: Dataset, results: Results, found: Sequence[Rle | None]) -> hotcoco.COCOeval:
    """An object without a mask is neither hit nor missed: its box counts as a crowd."""
    objects, sizes, has_mask = dataset.objects, dataset.sizes.copy(), dataset.has_mask
    if unmasked := np.count_nonzero(~has_mask & ~objects.is_crowd):
        logging.getLogger("fastdet").warning(
            "%d objects of %s have no mask, so mask AP leaves them out", unmasked, dataset.source
        )
    for image, mask in zip(results.image.tolist(), found, strict=True):  # the labels need not declare a size
        if mask:
            sizes[image] = mask["size"][::-1]
    sides = sizes.clip(1).round().astype(int).tolist()
    found = [
        mask or as_rle({"counts": [math.prod(sides[image])]}, sides[image])
        for image, mask in zip(results.image.tolist(), found, strict=True)
    ]

    def mask_of(index: int) -> Rle:
        frame, (x, y, width, height) = sizes[objects.image[index]], objects.boxes[index].tolist()
        if has_mask[index] and frame.all():
            return dataset.rle(index, frame)
        return as_rle([x, y, x + width, y, x + width, y + height, x, y + height], frame.clip(1))

    truth = _truth(dataset, sizes.clip(1), objects.is_crowd | ~has_mask, list(map(mask_of, range(len(has_mask)))))
    # Without boxes, so that a detection's size is its mask's.
    columns = results.image.tolist(), results.label.tolist(), results.scores.tolist(), found
    items = [
        dict(zip(("image_id", "category_id", "score", "segmentation"), row, strict=True))
        for row in zip(*columns, strict=True)
    ]
    return hotcoco.COCOeval(truth, truth.load_res(items), "segm")


def _metrics(scorer: hotcoco.COCOeval, max_detections: int) -> tuple[dict[str, float | None], NDArray[np.float64]]:
    """Also give the precision, as [class, IoU, recall]."""
    limits = [*(limit for limit in (1, 10) if limit < max_detections), max_detections]
    scorer.params.max_dets = limits
    scorer.evaluate()
    # Precision is needed at the last limit alone, and recall at no points. All of both would double a small job.
    points, scorer.params.rec_thrs = scorer.params.rec_thrs, [0.0]
    recall = _accumulated(scorer)["recall"]  # [IoU, class, size, limit]
    scorer.params.rec_thrs, scorer.params.max_dets = points, limits[-1:]
    precision = _accumulated(scorer)["precision"][..., 0]  # [IoU, recall, class, size]

    sizes = {"s": 1, "m": 2, "l": 3}
    parts = {"AP": precision[..., 0], "AP50": precision[0, ..., 0], "AP75": precision[5, ..., 0]}
    parts |= {f"AP{name}": precision[..., size] for name, size in sizes.items()}
    parts |= {f"AR{limit}": recall[:, :, 0, index] for index, limit in enumerate(limits)}
    parts |= {f"AR{name}": recall[:, :, size, -1] for name, size in sizes.items()}
    return {name: _mean(part) for name, part in parts.items()}, np.moveaxis(precision[..., 0], 2, 0)


def _accumulated(scorer: hotcoco.COCOeval) -> dict[str, Any]:
    scorer.accumulate()
    return scorer.eval or {}


def _mean(values: NDArray[np.float64]) -> float | None:
    defined = values[values > -1]
    return float(defined.mean()) if defined.size else None


def _best_threshold(scorer: hotcoco.COCOeval, results: Results, objects: int) -> Threshold | None:
    # Detections on crowds and past the limit have no status. Their ids count from 1.
    status = scorer.image_diagnostics(iou_thr=0.5, score_thr=float("inf"))["dt_status"]
    scores = results.scores[np.fromiter(status, np.int64, len(status)) - 1]
    order = np.argsort(-scores)
    hits = np.cumsum(np.fromiter(map("tp".__eq__, status.values()), bool, len(status))[order])
    if not hits.any():
        return None
    scores, kept = scores[order], np.arange(1, len(hits) + 1)
    f1 = np.where(np.diff(scores, append=-np.inf) < 0, 2 * hits / (kept + objects), 0)  # no threshold splits a tie
    best = f1.argmax()
    return Threshold(*map(float, (scores[best], f1[best], hits[best] / kept[best], hits[best] / objects)))
