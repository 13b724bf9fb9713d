"""The user's own map-style Dataset, as a source."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.utils.data import default_collate

from paceline.spec.code import FactorySpec
from paceline_trainers.data.cache import Alive, Decoded, Location, NumpyArray
from paceline_trainers.data.loader_processes import RowWorkers
from paceline_trainers.engine import Batch, TrainingError
from paceline_trainers.engine.batches import send
from paceline_trainers.own_code import call_factory

ROWS_A_TASK = 32


@runtime_checkable
class MapDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class OwnInputs(BaseModel):
    form: Literal["own"] = "own"
    network_shape: tuple[int, ...] = ()
    dtype: str = "float32"
    low: float = 0.0
    high: float = 0.0
    """The range of the finite values in the first rows."""

    @classmethod
    def like(cls, rows: Tensor) -> "OwnInputs":
        finite = rows[rows.isfinite()].double()
        low, high = (finite.min().item(), finite.max().item()) if len(finite) else (0.0, 0.0)
        return cls(network_shape=rows.shape[1:], dtype=str(rows.dtype).removeprefix("torch."), low=low, high=high)

    def example(self) -> Tensor:
        return torch.zeros(2, *self.network_shape, dtype=getattr(torch, self.dtype))

    def encoder(self) -> torch.nn.Module:
        return torch.nn.Identity()


def open_dataset(spec: FactorySpec, location: Location | None, alive: Alive) -> MapDataset:
    folder = location.raw_folder(alive) if location and location.files else None
    dataset = call_factory(spec, MapDataset, folder)  # type: ignore[type-abstract]
    if not len(dataset):
        raise TrainingError("data", f"{spec.factory} gave a dataset with no rows")
    return dataset


def _named(item: Any) -> dict[str, Any]:
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, tuple | list) and 1 <= len(item) <= 2:
        return dict(zip(("inputs", "targets"), item, strict=False))
    return {"inputs": item}


def _targets(dataset: MapDataset, rows: list[int]) -> list[NumpyArray]:
    return [np.asarray(_named(dataset[row])["targets"]) for row in rows]


def targets_of(dataset: MapDataset, name: str, alive: Alive, workers: int) -> Decoded | None:
    """Every row's target: the dataset's attribute `targets` if it has one, which spares loading each row."""
    if (targets := getattr(dataset, "targets", None)) is None:
        if "targets" not in _named(dataset[0]):
            return None
        targets = []
        with closing(RowWorkers(partial(_targets, dataset), workers)) as loader:
            for loaded in loader.load_all(list(torch.arange(len(dataset)).split(ROWS_A_TASK))):
                targets += loaded
                alive()
    if len(values := np.asarray(targets)) != len(dataset) or values.dtype.hasobject:
        raise TrainingError("user_code", f"{name} must have a number, a word or an array as each row's target")
    if values.dtype.kind == "f" and not (finite := np.isfinite(values).reshape(len(values), -1).all(1)).all():
        raise TrainingError(
            "data", f"{name} has a target that is not finite in row {finite.argmin()} (counting from 0)"
        )
    return Decoded(values, name)


def _collated(dataset: MapDataset, rows: NumpyArray, indices: list[int]) -> dict[str, Any]:
    return _named(getattr(dataset, "collate", default_collate)([dataset[row] for row in rows[indices].tolist()]))


class DatasetSource:
    """Rows are loaded under their chunk's seed, so random transforms repeat after a resume."""

    def __init__(self, dataset: MapDataset, rows: NumpyArray, targets: Tensor | None, workers: int = 0) -> None:
        self.prefetcher = RowWorkers(partial(_collated, dataset, rows), workers)
        self.dataset, self._rows = dataset, rows
        self._targets = targets
        self._device = torch.device("cpu")

    def __len__(self) -> int:
        return len(self._rows)

    def name_of(self, index: int) -> str:
        return f"row {self._rows[index]}"

    def to(self, device: torch.device) -> None:
        self._device = device

    def fetch(self, indices: Tensor) -> Batch:
        batch = Batch(self.prefetcher.load(listed := indices.tolist()))
        if self._targets is not None:
            batch["targets"] = self._targets[self._rows[listed].tolist()]
        if not isinstance(batch.get("targets"), Tensor):  # words, where only predictions are wanted
            batch.pop("targets", None)
        for name, values in batch.items():
            if not isinstance(values, Tensor):
                kind = type(values).__name__
                raise TrainingError(
                    "user_code", f'a batch must hold tensors, and "{name}" is a {kind}; give the dataset a collate'
                )
            batch[name] = send(values.float() if values.dtype == torch.float64 else values, self._device)
        return batch
