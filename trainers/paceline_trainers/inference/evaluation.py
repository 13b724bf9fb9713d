"""Gathers what a prediction job's scorer makes of each row, on the disk, and turns it into the job's scores."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline_trainers.data.cache import NumpyArray, mapped
from paceline_trainers.engine import Batch
from paceline_trainers.engine.reporting.reporter import describe_scores
from paceline_trainers.families.scorer import RowScorer

PART_BYTES = 1 << 24
NAMED = 5
UNSEEN, FAULT = "unseen", "fault"
"""Beside the scorer's tensors: the class of each row that training never saw, and why a target could not be read."""

Arrays = Mapping[str, NumpyArray]


def joined(blocks: Sequence[Arrays]) -> dict[str, NumpyArray]:
    """Any of the blocks may lack any of the arrays."""
    names = dict.fromkeys(name for block in blocks for name in block)
    return {name: np.concatenate([block[name] for block in blocks if name in block]) for name in names}


class _Parts(Sequence[Batch]):
    """Rows in parts of one size, so that no sum depends on where the job saved. Each is mapped only while in use."""

    def __init__(self, folder: Path) -> None:
        self.rows, self._folder, self._count = 0, folder, 0
        self._waiting: list[Arrays] = []
        self._names: list[str] = []

    def add(self, arrays: Arrays) -> None:
        self._names, self._waiting = list(arrays), [*self._waiting, arrays]
        self.rows += len(arrays[self._names[0]])
        size = max(1, PART_BYTES // sum(each[0].nbytes for each in arrays.values()))
        if self.rows >= (self._count + 1) * size:
            rest = joined(self._waiting)
            while self.rows >= (self._count + 1) * size:
                self._write({name: each[:size] for name, each in rest.items()})
                rest = {name: each[size:] for name, each in rest.items()}
            self._waiting = [rest] if self.rows > self._count * size else []

    def close(self) -> None:
        if self._waiting:
            self._write(joined(self._waiting))
        self._waiting = []

    def _write(self, arrays: Arrays) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for name, each in arrays.items():  # by column, as each class is ranked by itself
            np.save(self._folder / f"{self._count}-{name}.npy", np.asfortranarray(each))
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, at: Any) -> Any:
        number = range(self._count)[at]
        return Batch({name: torch.from_numpy(mapped(self._folder / f"{number}-{name}.npy")) for name in self._names})


class Evaluation:
    def __init__(self, scorer: RowScorer, folder: Path) -> None:
        self._scorer, self._parts = scorer, _Parts(folder)
        self._unseen, self._fault = 0, ""
        self._classes: list[str] = []

    def add(self, evaluated: Arrays) -> None:
        """The rows come in their order."""
        tensors = dict(evaluated)
        unseen, faults = (tensors.pop(name, np.empty(0)).tolist() for name in (UNSEEN, FAULT))
        self._unseen += len(unseen)
        self._classes = list(dict.fromkeys([*self._classes, *unseen]))[: NAMED + 1]
        self._fault = self._fault or next(iter(faults), "")
        if tensors:
            self._parts.add(tensors)

    def finish(self, rows: int) -> tuple[dict[str, float | None], list[tuple[str, str]]]:
        """The metrics of a job of so many rows, and its events, each with its kind."""
        self._parts.close()
        scored, unseen = self._parts.rows, self._unseen
        found = self._scorer.score(self._parts) if scored else {}
        scores = {f"test/{name}": float(each) if math.isfinite(each) else None for name, each in found.items()}
        named = ", ".join(f'"{each}"' for each in self._classes[:NAMED]) + " and others" * bool(self._classes[NAMED:])
        lead = "Some rows were not scored" if scores else "No row was scored"
        events = [("warning", f"{lead}, as {self._fault}")] if self._fault else []
        if not scores:  # images that are only to be predicted may lie in folders of any name, so this is no warning
            return {}, events + [("unscored", f"{lead}, as training never saw their classes: {named}.")] * bool(unseen)
        if missing := rows - scored - unseen:
            events.append(("warning", f"{missing:,} of {rows:,} rows have no target, and are not in the scores."))
        if unseen:
            accuracy = found["accuracy"] * scored / (scored + unseen)
            message = (
                f"{unseen:,} of {rows:,} rows have a class that training never saw ({named}), and are not in the "
                f"scores. Counted as mistakes, they would bring the accuracy to {accuracy:.4g}."
            )
            events.append(("warning", message))
        events.append(("tested", f"On {scored:,} rows, the model has {describe_scores(scores)}."))
        counts = {"test/rows": scored, "test/rows_without_target": missing, "test/rows_of_unseen_class": unseen}
        return scores | counts, events
