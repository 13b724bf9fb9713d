"""A downloaded checkpoint, ready to predict with no service."""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import ValidationError

from paceline.formats.arrays import DataError
from paceline.formats.checkpoint import WEIGHTS, CheckpointError, read_manifest
from paceline.formats.local import local_files
from paceline.formats.roles import BUILTINS, find_inputs
from paceline.spec import JobSpec
from paceline_trainers.datasets.decoding import Decoded, Location, NumpyArray, decode, read_shapes
from paceline_trainers.datasets.loading import Description
from paceline_trainers.engine.checkpoints import load_weights
from paceline_trainers.families import FAMILIES


class Model:
    def __init__(self, folder: Path) -> None:
        self.manifest = read_manifest(folder, needed=(WEIGHTS,))
        try:
            self.spec = JobSpec.model_validate(self.manifest.spec)
            self.data = Description.model_validate(self.manifest.data)
        except ValidationError:
            raise CheckpointError(f"{folder} was not made by a built-in trainer of this release") from None
        with torch.random.fork_rng(devices=[]):
            self.trainer = FAMILIES[self.spec.trainer.kind](self.spec, self.data)
        load_weights(self.trainer.parts, folder)
        for part in self.trainer.parts.values():
            part.module.eval()

    def predict(self, inputs: ArrayLike) -> NumpyArray:
        """Predictions in the user's own labels or units, for rows like the training rows before scaling."""
        values = np.array(inputs, order="C")
        if values.dtype.kind not in "biuf" or not values.ndim or not values.size:
            raise DataError("the input must be an array of numbers, with at least one row")
        if not np.isfinite(values).all():
            raise DataError("the input holds a number that is not finite")
        return self._predict(Decoded(values.astype(values.dtype.newbyteorder("="), copy=False), "the input"))

    def predict_dataset(self, dataset: str | os.PathLike[str]) -> NumpyArray:
        """Predictions for a file, a folder or a `builtin:` set, as training would read it. Targets are ignored."""
        label = os.fspath(dataset)
        files = {} if label in BUILTINS else local_files([Path(label)])
        with tempfile.TemporaryDirectory() as cache:
            location = Location(label, Path(cache), files)
            shapes = read_shapes(location)
            name = self.data.inputs.array if self.data.inputs.array in shapes else find_inputs(shapes)
            if not name:
                raise DataError(f'{label} has no array "{self.data.inputs.array}"; it has {", ".join(shapes)}')
            return self._predict(decode(location, name))

    @torch.no_grad()
    def _predict(self, array: Decoded) -> NumpyArray:
        scale = self.data.inputs.scaler()
        # The chunks and the precision of validation, so that its scores come out again.
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=self.spec.precision == "bf16"):
            chunks = self.data.inputs.conform(array).split(self.spec.rows_a_chunk)
            return np.concatenate([self.trainer.predict(scale(chunk)) for chunk in chunks])


def load(folder: str | os.PathLike[str]) -> Model:
    """Load a checkpoint's folder, after checking the weights against their SHA-256."""
    return Model(Path(folder))
