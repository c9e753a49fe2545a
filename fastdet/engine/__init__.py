"""Train, load, run, score and export detectors. It needs the `train` extra."""

from fastdet.data.memory import keep_freed_memory
from fastdet.engine.assigning import assign
from fastdet.engine.checking import check
from fastdet.engine.evaluation import evaluate
from fastdet.engine.exporting import export
from fastdet.engine.prediction import predict, predictions
from fastdet.engine.predictor import Prediction, Predictor
from fastdet.engine.recipe import Recipe
from fastdet.engine.scoring import Evaluation
from fastdet.engine.training import train
from fastdet.engine.weights import load, save

__all__ = [
    "Evaluation",
    "Prediction",
    "Predictor",
    "Recipe",
    "assign",
    "check",
    "evaluate",
    "export",
    "keep_freed_memory",
    "load",
    "predict",
    "predictions",
    "save",
    "train",
]
