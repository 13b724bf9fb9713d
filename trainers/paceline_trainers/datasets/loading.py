"""A job's datasets as sources, with the description that travels in its checkpoints."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from pydantic import BaseModel

from paceline.formats.arrays import DataError
from paceline.formats.roles import choose_arrays
from paceline.spec import JobSpec
from paceline_trainers.datasets.decoding import Decoded, Location, NumpyArray, decode, read_shapes
from paceline_trainers.datasets.inputs import MAX_CHANNELS, Inputs, image_layout
from paceline_trainers.datasets.splits import split_rows
from paceline_trainers.datasets.targets import Target, guess_task, labels_of
from paceline_trainers.engine import Batch, Splits, TensorSource


class Description(BaseModel):
    inputs: Inputs
    target: Target
    train_rows: int
    validation_rows: int

    def summary(self) -> str:
        kind = "rows" if self.inputs.layout == "table" else "images"
        target = self.target
        what = f"{target.outputs} classes" if target.classes else f"{target.outputs} number{'s' * (target.outputs > 1)}"
        return (
            f"Read {self.train_rows:,} training and {self.validation_rows:,} validation {kind} of shape "
            f'{self.inputs.shape} from "{self.inputs.array}". The task is {target.task}: {what}, from "{target.array}".'
        )


def load_data(
    spec: JobSpec,
    locations: Mapping[str, Location],
    known: Description | None = None,
    alive: Callable[[], None] = lambda: None,
) -> tuple[Splits, Description]:
    """`locations` is keyed by the fields of `spec.data`. A resumed job passes the description that it has."""
    names, (inputs, targets) = _read(spec, locations, "train", alive)
    task = guess_task(targets) if spec.trainer.task == "auto" else spec.trainer.task
    labels = labels_of(targets) if task == "classification" else None
    train_rows, held_out = split_rows(len(inputs.values), spec.data.validation_fraction or 0.0, spec.seed, labels)
    scaling = known.inputs if known else Inputs.fit(names[0], inputs, train_rows, _are_images(spec, inputs), alive)
    target = known.target if known else Target.fit(names[1], targets, train_rows, task)
    scale = scaling.scaler()

    def source(inputs: Decoded, targets: Decoded, rows: NumpyArray | None = None) -> TensorSource:
        return TensorSource(
            {"inputs": scaling.conform(inputs), "targets": target.encode(targets)},
            subset=None if rows is None or len(rows) == len(inputs.values) else torch.from_numpy(rows),
            prepare=lambda batch: Batch(inputs=scale(batch["inputs"]), targets=batch["targets"]),
        )

    if spec.data.validation:
        validation = source(*_read(spec, locations, "validation", alive)[1])
    else:
        validation = source(inputs, targets, held_out)
    description = Description(
        inputs=scaling, target=target, train_rows=len(train_rows), validation_rows=len(validation)
    )
    return Splits(source(inputs, targets, train_rows), validation or None), description


def _read(
    spec: JobSpec, locations: Mapping[str, Location], role: str, alive: Callable[[], None]
) -> tuple[tuple[str, str], tuple[Decoded, Decoded]]:
    names = choose_arrays(read_shapes(locations[role]), spec.data, role)
    inputs, targets = (decode(locations[role], name, alive) for name in names)
    if len(inputs.values) != len(targets.values):
        raise DataError(
            f"{inputs.origin} has {len(inputs.values):,} rows, but {targets.origin} has {len(targets.values):,}"
        )
    return names, (inputs, targets)


def _are_images(spec: JobSpec, inputs: Decoded) -> bool:
    shape, network = inputs.values.shape[1:], spec.trainer.network.name
    if network not in ("cnn", "resnet"):
        channels = min(shape[0], shape[2]) if len(shape) == 3 else 1
        return inputs.values.dtype == np.uint8 and image_layout(shape) != "table" and channels <= MAX_CHANNELS
    if image_layout(shape) == "table":
        raise DataError(f"the {network} network needs images, but {inputs.origin} has rows of shape {shape}; use mlp")
    return True
