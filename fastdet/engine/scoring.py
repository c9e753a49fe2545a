"""COCO's box metrics, by hotcoco."""

import dataclasses
from typing import Any, NamedTuple

import hotcoco
import numpy as np
from numpy.typing import NDArray

from fastdet.data.dataset import Dataset, Results


class ClassScore(NamedTuple):
    name: str
    objects: int
    detections: int
    ap: float | None  # None without objects
    ap50: float | None
    precision: NDArray[np.float64]  # [101], at IoU 0.5 and each recall from 0 to 1


class Threshold(NamedTuple):
    """The score from which to keep detections for the best F1, over all classes at IoU 0.5."""

    score: float
    f1: float
    precision: float
    recall: float


@dataclasses.dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float | None]  # AP, AP50, ...; None where there are no such objects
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
            for own in self.classes
        ]
        best = self.best_threshold and self.best_threshold._asdict()
        return {**self.metrics, "images": self.images, "best_threshold": best, "classes": per_class}


def score(dataset: Dataset, results: Results, max_detections: int = 100) -> Evaluation:
    """As in COCO, the limit is for each image and class."""
    objects, classes = dataset.objects, len(dataset.class_names)
    truth = hotcoco.COCO.from_arrays(
        [{"id": index, "width": 0, "height": 0} for index in range(len(dataset.image_ids))],
        [{"id": label, "name": str(label)} for label in range(classes)],
        objects.image,
        objects.label,
        objects.boxes,
        area=objects.area,
        iscrowd=objects.is_crowd,
    )
    scorer = hotcoco.COCOeval(
        truth, truth.load_res(np.column_stack([results.image, results.boxes, results.scores, results.label])), "bbox"
    )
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
    counts = (
        np.bincount(labels, minlength=classes).tolist() for labels in (objects.label[~objects.is_crowd], results.label)
    )
    per_class = [
        ClassScore(name, true, found, _mean(curves), _mean(curves[0]), curves[0].clip(0))
        for name, true, found, curves in zip(
            dataset.class_names, *counts, np.moveaxis(precision[..., 0], 2, 0), strict=True
        )
    ]
    best = _best_threshold(scorer, results, sum(own.objects for own in per_class))
    return Evaluation(
        {name: _mean(part) for name, part in parts.items()}, per_class, best, len(dataset.image_ids), scorer
    )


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
