"""Draws new rows from a generative checkpoint, and writes them in the data's own form."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor

from paceline.errors import PacelineError, unknown
from paceline.formats.tables.spreadsheet import write_csv
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.description import Description
from paceline_trainers.data.tables.cells import spelling
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.data.targets import Label
from paceline_trainers.engine import Batch
from paceline_trainers.engine.randomness import derive_seed
from paceline_trainers.families.generative.spaces import records
from paceline_trainers.families.generative.trainer import Generative
from paceline_trainers.families.pictures import tiled

CHUNK = 128
"""Not the job's `chunk_size`, so that a seed gives the same rows however the model was trained."""
MAX_VALUES = 1_000_000_000
MAX_PIXELS = 50_000_000
"""Pillow warns of a picture that is not much larger."""


class Sampler:
    def __init__(self, trainer: Generative, data: Description) -> None:
        self._trainer = trainer
        self._space = trainer.space
        self._data = data

    def draw(self, rows: int, seed: int, label: Label | None) -> NumpyArray:
        chunks = [self._as_data(*each) for each in self._chunks(rows, seed, label)]
        return np.concatenate(chunks)

    def write(self, path: Path, rows: int, seed: int, label: Label | None) -> None:
        space, suffix = self._space, path.suffix.lower()
        suffixes = [".npy", *([".png"] if space.is_image else [".csv"] if space.names or space.choices else [])]
        if suffix not in suffixes:
            raise PacelineError(f"this model's samples go into {' or '.join(suffixes)}, and not into {path.name}")
        if suffix == ".png":
            if rows > (most := MAX_PIXELS // math.prod(space.shape[1:])):
                raise PacelineError(f"one picture holds up to {most:,} of these samples; use .npy")
            points = torch.cat([points for points, _ in self._chunks(rows, seed, label)])
            tiled(points, math.ceil(math.sqrt(rows))).save(_with_folder(path), "PNG")
            return
        samples = self.draw(rows, seed, label)
        names = samples.dtype.names
        if suffix == ".npy":
            plain = names and all(samples.dtype[name].kind in "if" for name in names)
            with _with_folder(path).open("wb") as file:
                np.save(file, structured_to_unstructured(samples) if plain else samples)
            return
        columns = [samples[name] for name in names] if names else list(samples.reshape(rows, -1).T)
        with _with_folder(path).open("w", encoding="utf-8", newline="") as text:
            write_csv(text, [names or space.names])
            write_csv(text, (map(_cell, row) for row in zip(*columns, strict=True)))

    def _chunks(self, rows: int, seed: int, label: Label | None) -> Iterator[tuple[Tensor, Tensor]]:
        """Points and their classes. Every chunk is drawn whole, so that asking for more keeps the first rows."""
        most = MAX_VALUES // math.prod(self._space.shape)
        if not 1 <= rows <= most:
            raise PacelineError(f"ask for 1 to {most:,} samples at a time; another seed gives others")
        shares = self._shares(label)
        for start in range(0, rows, CHUNK):
            with torch.random.fork_rng(devices=[]), torch.no_grad():
                torch.default_generator.manual_seed(derive_seed(seed, "sample", start))
                classes = shares.multinomial(CHUNK, replacement=True)
                points = self._trainer.sample(Batch(targets=classes))
            if not points.isfinite().all():
                raise PacelineError("this checkpoint's samples are not finite; try an earlier one")
            yield points[: rows - start], classes[: rows - start]

    def _shares(self, label: Label | None) -> Tensor:
        """How often each class is drawn: as often as in training, unless one is asked for."""
        target, classes = self._data.target, self._trainer.classes
        if label is None:
            return torch.tensor(target.counts if target else [1]).double()
        if not target:
            raise PacelineError("this model knows no classes; train it with trainer.conditional: true")
        if str(label) in classes:
            return torch.tensor([each == str(label) for each in classes]).double()
        if sum(alike := [spelling(each) == spelling(str(label)) for each in classes]) != 1:
            raise PacelineError(f"this model has {unknown('class', str(label), classes)}")
        return torch.tensor(alike).double()

    def _as_data(self, points: Tensor, classes: Tensor) -> NumpyArray:
        samples, target, inputs = self._space.as_data(points), self._data.target, self._data.inputs
        if not (target and isinstance(inputs, TableInputs)):
            return samples
        columns = [(each.name, samples[each.name]) for each in inputs.features]
        columns.insert(inputs.target_position, (target.name, np.array(target.classes)[classes.numpy()]))
        return records(dict(columns))


def _with_folder(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _cell(value: Any) -> object:
    if value != value:  # NaN or NaT
        return ""
    if isinstance(value, np.datetime64):
        return str(value).replace("T", " ")
    return np.format_float_positional(value, trim="-") if isinstance(value, np.floating) else value
