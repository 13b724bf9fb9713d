"""Before an off-policy job's first step: looks at its environment and its file, and decides what the spec left open."""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np
import psutil
import torch

from paceline.formats.streams import DataError
from paceline.spec import SpecError
from paceline.spec.networks import AutoNetwork, MlpSpec
from paceline.spec.off_policy import OffPolicySpec
from paceline_trainers.datasets.cache import Alive, Location
from paceline_trainers.datasets.description import Description
from paceline_trainers.datasets.environments import describe_environment
from paceline_trainers.datasets.inputs import ArrayInputs
from paceline_trainers.datasets.transitions import Columns, as_rows, check_fit, guess_world, read_transitions
from paceline_trainers.datasets.world import World
from paceline_trainers.engine import Reporter, Splits, TensorSource

FIRST_VALIDATION_SEED = 1_000_000

_WEIGHTED = {"temperature": 0.5, "max_weight": 20.0}
DEFAULTS: Mapping[str, Mapping[str, object]] = {
    "dqn": {"steps_per_epoch": 5000, "return_steps": 8, "final_epsilon": 0.04, "exploration_fraction": 0.16},
    "sac": {"steps_per_epoch": 2000, "return_steps": 1},
    "awr": {"steps_per_epoch": 2000, "return_steps": 10, **_WEIGHTED},
    "awac": {"steps_per_epoch": 2000, "return_steps": 1, **_WEIGHTED},
    "crr": {"steps_per_epoch": 2000, "return_steps": 1, "weights": "binary", **_WEIGHTED},
}


def load_experience(
    spec: OffPolicySpec, file: Location | None, earlier: Description | None, reporter: Reporter, alive: Alive
) -> tuple[Splits, Description]:
    """The scaling of an `earlier` attempt or job is kept. Validation rows are the seeds of its episodes."""
    arrays = read_transitions(file, alive) if file else {}
    world = describe_environment(spec) if spec.environment else guess_world(arrays)
    _resolve(spec, world, offline=bool(file))
    inputs, train, news = _scaled_by_bounds(world), None, world.summary()
    if file:
        check_fit(arrays, world, spec.environment or file.name)
        train = TensorSource(
            {"transitions": as_rows(file, arrays, world, spec.return_steps or 1, spec.discount, alive)}
        )
        if not world.categories:
            fitted = ArrayInputs.fit("observations", arrays["observations"], np.arange(len(train)), False, alive)
            inputs.mean, inputs.std = fitted.mean, fitted.std
        reporter.contents("train", {"rows": len(train)})
        news = f"Read {len(train):,} transitions. {news}"
    if earlier and earlier.world and isinstance(earlier.inputs, ArrayInputs):
        same = (earlier.world.observation_shape, earlier.world.categories) == (inputs.shape, world.categories)
        inputs = earlier.inputs if same else inputs
    reporter.event("data", f"{news} The method is {spec.method}.")
    seeds = torch.arange(spec.validation_episodes if spec.environment else 0) + FIRST_VALIDATION_SEED
    description = Description(inputs=inputs, world=world, train_rows=len(train or ()), validation_rows=len(seeds))
    return Splits(train, TensorSource({"seeds": seeds}) or None), description


def _scaled_by_bounds(world: World) -> ArrayInputs:
    """Numbers with bounds go from -1 to 1, and categories count from 0."""
    low, high = (np.array(each or [0.0] * world.observed) for each in (world.observation_low, world.observation_high))
    mean = low if world.categories else (low + high) / 2
    std = np.where((high > low) & (not world.categories), (high - low) / 2, 1.0)
    stored = {"array": "observations", "shape": world.observation_shape, "dtype": "float32", "layout": "flat"}
    spread = {"low": low.tolist(), "high": high.tolist(), "mean": mean.tolist(), "std": std.tolist()}
    return ArrayInputs.model_validate(stored | spread | {"whole": bool(world.categories)})


def _resolve(spec: OffPolicySpec, world: World, offline: bool) -> None:
    fitting: Literal["dqn", "sac"] = "dqn" if world.choices else "sac"
    if spec.method == "auto":
        spec.method = "crr" if offline else fitting
    if spec.method in ("dqn", "sac") and spec.method != fitting:
        needs, has = ("continuous", "discrete") if world.choices else ("discrete", "continuous")
        why = f"{spec.method} needs {needs} actions, and those of {spec.environment} are {has}; use {fitting}"
        raise SpecError({"trainer.method": why})
    if wrong := spec.foreign_options(spec.method):
        raise SpecError(
            {f"trainer.{name}": f"{why}, and the method is {spec.method}" for (name,), why in wrong.items()}
        )

    def fill(**defaults: object) -> None:
        for name, value in defaults.items():
            if getattr(spec, name) is None:
                setattr(spec, name, value)

    dqn = spec.method == "dqn"
    fill(collectors=0 if offline else 4 if dqn else 1, collect_steps=2 if dqn else 1, target_decay=0.99)
    updates = max(1, math.ceil(spec.steps_per_round / (2 if dqn else 1)))
    fill(critic_steps=updates, **({} if dqn else {"policy_steps": updates}))
    fill(**DEFAULTS[spec.method])
    fill(warmup_steps=0 if offline else min(1000, (spec.steps_per_epoch or 0) // 2))
    if isinstance(spec.network, AutoNetwork):
        spec.network = MlpSpec(hidden=[128, 128], dropout=spec.network.dropout or 0.0)
    size, memory = 4 * spec.buffer_size * Columns(world).width, psutil.virtual_memory().total
    if spec.collectors and 2 * size > memory:  # a checkpoint takes a copy
        raise DataError(
            f"trainer.buffer_size: the buffer takes {size / 1e9:,.1f} GB, over half of this worker's memory"
        )
