"""Scoring a detector during training, with every rank taking its share of the images."""

from fastdet.data.dataset import Dataset, Results
from fastdet.engine.evaluation import detect_all
from fastdet.engine.ranks import Rank
from fastdet.engine.scoring import ClassScore, score
from fastdet.models import Detector

_LOGGED = "AP", "AP50", "AP75", "mask_AP", "mask_AP50"


def validate(detector: Detector, dataset: Dataset, rank: Rank) -> tuple[dict[str, float | None], list[ClassScore]]:
    """Give each rank the metrics that a run logs, and each class's."""
    shard = range(rank.number, len(dataset.image_ids), rank.total)
    found = rank.gather(detect_all(dataset, detector, shard, 100, {"device": str(rank.device)}))
    evaluation = score(dataset, Results.joined(found)) if rank.number == 0 else None
    metrics, classes = rank.gather((evaluation.metrics, evaluation.classes) if evaluation else ({}, []))[0]
    return {name: metrics[name] for name in _LOGGED if name in metrics}, classes
