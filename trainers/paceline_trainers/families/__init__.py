"""The trainers, by the `trainer.kind` that names each. A spec and the data's description are enough to build one."""

from collections.abc import Callable
from typing import Any

from paceline.spec.trainers import CustomSpec
from paceline_trainers.datasets.description import Description
from paceline_trainers.engine import Trainer
from paceline_trainers.families.supervised import Supervised
from paceline_trainers.own_code import call_factory


def _custom(spec: CustomSpec, data: Description) -> Trainer:
    return call_factory(spec, Trainer, data)  # type: ignore[type-abstract]


FAMILIES: dict[str, Callable[[Any, Description], Trainer]] = {"supervised": Supervised, "custom": _custom}
