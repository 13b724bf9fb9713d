"""The training engine and the built-in trainers. Nothing here needs the service."""

from paceline_trainers.data.inference import UnknownValuesWarning
from paceline_trainers.engine import Batch, Losses, Part, Run, Trainer
from paceline_trainers.families.family import Family
from paceline_trainers.families.predictor import Predictor
from paceline_trainers.inference.exporting import export
from paceline_trainers.inference.loading import Model, load
from paceline_trainers.local import train

__all__ = [
    "Batch",
    "Family",
    "Losses",
    "Model",
    "Part",
    "Predictor",
    "Run",
    "Trainer",
    "UnknownValuesWarning",
    "export",
    "load",
    "train",
]
