"""The off-policy family: reads the environment and the file of transitions, and decides the options that they do."""

import math
from collections.abc import Mapping

import numpy as np
import torch

from paceline.formats.files.streams import DataError
from paceline.machine import usable_memory
from paceline.spec import JobSpec, SpecError
from paceline.spec.families.off_policy import OffPolicySpec
from paceline.spec.training.networks import AutoNetwork, MlpSpec
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.description import Description
from paceline_trainers.data.inputs import ArrayInputs
from paceline_trainers.data.loading import Loader
from paceline_trainers.data.world import World
from paceline_trainers.engine import Splits, TensorSource
from paceline_trainers.families.family import Family
from paceline_trainers.families.off_policy.dqn import Dqn
from paceline_trainers.families.off_policy.environments import describe_environment
from paceline_trainers.families.off_policy.sac import Sac
from paceline_trainers.families.off_policy.transitions import (
    RowLayout,
    as_rows,
    check_fit,
    guess_world,
    read_transitions,
)
from paceline_trainers.families.off_policy.weighted import Awac, Awr
from paceline_trainers.families.predictor import Predictor

FIRST_VALIDATION_SEED = 1_000_000

METHODS: Mapping[str, type[Dqn | Sac | Awr | Awac]] = {"dqn": Dqn, "sac": Sac, "awr": Awr, "awac": Awac, "crr": Awac}
_WEIGHTED = {"temperature": 0.5, "max_weight": 20.0}
DEFAULTS: Mapping[str, Mapping[str, object]] = {
    "dqn": {"steps_per_epoch": 5000, "return_steps": 8, "final_epsilon": 0.04, "exploration_fraction": 0.16},
    "sac": {"steps_per_epoch": 2000, "return_steps": 1},
    "awr": {"steps_per_epoch": 2000, "return_steps": 10, **_WEIGHTED},
    "awac": {"steps_per_epoch": 2000, "return_steps": 1, **_WEIGHTED},
    "crr": {"steps_per_epoch": 2000, "return_steps": 1, "weights": "binary", **_WEIGHTED},
}


class _ExperienceLoader(Loader):
    """The validation rows are the seeds of the episodes that are scored."""

    def describe(self, spec: JobSpec, options: OffPolicySpec) -> Description:
        file, alive = self.context.locations.get("train"), self.context.alive
        self._arrays = arrays = read_transitions(file, alive) if file else {}
        self._world = world = describe_environment(options) if options.environment else guess_world(arrays)
        inputs, rows = _scaled_by_bounds(world), len(arrays["actions"].values) if file else 0
        if file:
            check_fit(arrays, world, world.environment or file.name)
        if file and not world.categories:
            fitted = ArrayInputs.fit("observations", arrays["observations"], np.arange(rows), False, alive)
            inputs.mean, inputs.std = fitted.mean, fitted.std
        earlier = self.context.resumed or self.context.warm
        if earlier and earlier.world and isinstance(earlier.inputs, ArrayInputs):
            same = (earlier.world.observation_shape, earlier.world.categories) == (inputs.shape, world.categories)
            inputs = earlier.inputs if same else inputs
        self._seeds = torch.arange(options.validation_episodes if options.environment else 0) + FIRST_VALIDATION_SEED
        return Description(inputs=inputs, world=world, train_rows=rows, validation_rows=len(self._seeds))

    def load(self, spec: JobSpec, options: OffPolicySpec) -> Splits:
        context, world, train, read = self.context, self._world, None, ""
        size, memory = 4 * options.buffer_size * RowLayout(world).width, usable_memory()
        if options.collectors and 2 * size > memory:  # a checkpoint takes a copy
            fault = f"the buffer takes {size / 1e9:,.1f} GB, over half of this worker's memory"
            raise DataError(f"trainer.buffer_size: {fault}")
        if file := context.locations.get("train"):
            rows = as_rows(file, self._arrays, world, options.return_steps or 1, options.discount, context.alive)
            train, read = TensorSource({"transitions": rows}), f"Read {len(rows):,} transitions. "
            context.reporter.contents("train", {"rows": len(rows)})
        context.event(f"{read}{world.summary()} The method is {options.method}.")
        return Splits(train, TensorSource({"seeds": self._seeds}) or None)


class _PolicyPredictor(Predictor):
    buffers, squeezes = ("frame",), False

    def columns(self, outputs: NumpyArray) -> dict[str, NumpyArray]:
        return super().columns(outputs.ravel() if outputs.size == len(outputs) else outputs)


def _scaled_by_bounds(world: World) -> ArrayInputs:
    """Numbers with bounds go from -1 to 1, and categories count from 0."""
    low, high = (np.array(each or [0.0] * world.observed) for each in (world.observation_low, world.observation_high))
    mean = low if world.categories else (low + high) / 2
    std = np.where((high > low) & (not world.categories), (high - low) / 2, 1.0)
    stored = {"array": "observations", "shape": world.observation_shape, "dtype": "float32", "layout": "flat"}
    spread = {"low": low.tolist(), "high": high.tolist(), "mean": mean.tolist(), "std": std.tolist()}
    return ArrayInputs.model_validate(stored | spread | {"whole": bool(world.categories)})


def _resolve(spec: JobSpec, options: OffPolicySpec, data: Description) -> JobSpec:
    assert data.world
    world, offline, fitting = data.world, bool(spec.data.train), "dqn" if data.world.choices else "sac"
    options = options.fill(method="crr" if offline else fitting, max_episode_steps=world.max_episode_steps)
    options, method = options.replace(environment=world.environment or options.environment), options.method
    if method in ("dqn", "sac") and method != fitting:
        needs, has = ("continuous", "discrete") if world.choices else ("discrete", "continuous")
        why = f"{method} needs {needs} actions, and those of {options.environment} are {has}; use {fitting}"
        raise SpecError({"trainer.method": why})
    if wrong := options.foreign_options(method):
        raise SpecError({f"trainer.{name}": f"{why}, and the method is {method}" for (name,), why in wrong.items()})
    dqn = method == "dqn"
    options = options.fill(collectors=0 if offline else 4 if dqn else 1, collect_steps=2 if dqn else 1)
    updates = max(1, math.ceil(options.steps_per_round / (2 if dqn else 1)))
    options = options.fill(critic_steps=updates, policy_steps=None if dqn else updates, **DEFAULTS[method])
    options = options.fill(warmup_steps=0 if offline else min(1000, (options.steps_per_epoch or 0) // 2))
    if isinstance(options.network, AutoNetwork):
        options = options.replace(network=MlpSpec(hidden=[128, 128], dropout=options.network.dropout or 0.0))
    return spec.replace(trainer=options.fill(target_decay=0.99))


FAMILY = Family(
    lambda options, data: METHODS[options.method](options, data), _resolve, _ExperienceLoader, _PolicyPredictor
)
