"""The built-in trainers, by the `trainer.kind` that names each."""

from paceline_trainers.families.family import Family
from paceline_trainers.families.supervised import Supervised

FAMILIES: dict[str, type[Family]] = {"supervised": Supervised}
