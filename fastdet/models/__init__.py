"""Detectors made of shared backbones, necks and heads."""

from fastdet.losses.masks import Masks
from fastdet.models.catalogue import NAMES, build
from fastdet.models.detector import Description, Detector, Preprocessing, Targets
from fastdet.models.folding import for_inference

__all__ = ["NAMES", "Description", "Detector", "Masks", "Preprocessing", "Targets", "build", "for_inference"]
