"""The one training loop, and the pieces that a family of trainers is made of."""

from paceline_trainers.engine.batches import Batch, Rows, Source, Splits, TensorSource
from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.loop import Ending, Loop
from paceline_trainers.engine.parts import Losses, Part
from paceline_trainers.engine.reporting.metrics import diverged
from paceline_trainers.engine.reporting.reporter import Progress, Reporter, Saved
from paceline_trainers.engine.run import Run
from paceline_trainers.engine.trainer import Stateful, Trainer

__all__ = [
    "Batch",
    "Ending",
    "Group",
    "Loop",
    "Losses",
    "Part",
    "Progress",
    "Reporter",
    "Rows",
    "Run",
    "Saved",
    "Source",
    "Splits",
    "Stateful",
    "TensorSource",
    "Trainer",
    "TrainingError",
    "diverged",
]
