"""Load, run, score and export detectors. It needs the `train` extra."""

from fastdet.engine.evaluation import evaluate
from fastdet.engine.exporting import export
from fastdet.engine.prediction import predict
from fastdet.engine.predictor import Prediction, Predictor
from fastdet.engine.scoring import Evaluation
from fastdet.engine.weights import load, save

__all__ = ["Evaluation", "Prediction", "Predictor", "evaluate", "export", "load", "predict", "save"]
