"""The replay buffer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from paceline_trainers.engine import Batch, Run
from paceline_trainers.engine.batches import send
from paceline_trainers.families.ring_buffer import RingBuffer


class Replay:
    """The latest transitions, alike on all ranks, beside those of the job's file, which are never dropped.

    Only the filled rows are saved, and nothing is allocated for a model that only predicts.
    """

    def __init__(self, size: int, width: int) -> None:
        self._size = size
        self._ring = RingBuffer(0, (width,))

    def __len__(self) -> int:
        return min(self._ring.added, self._size)

    def add(self, rows: Tensor, device: torch.device) -> None:
        ring = self._ring
        # It grows by doubling. Until it has its full size, it has not wrapped around.
        if (needed := min(ring.added + len(rows), self._size)) > len(ring.points) or ring.points.device != device:
            grown = torch.zeros(min(2 * needed, self._size), rows.shape[1], device=device)
            grown[: len(self)] = ring.points[: len(self)]
            ring.points = grown
        if len(rows):
            ring.add(send(rows[-self._size :], device))

    def sample(self, run: Run) -> Batch:
        """Each transition is as likely as any other."""
        stored = len(run.source or ())
        indices = torch.randint(stored + len(self), (run.batch_size,))
        if not run.source:
            return Batch(transitions=self._ring.points.index_select(0, send(indices, run.device)))
        rows = run.source.fetch(indices[indices < stored]).transitions
        if len(self):
            rows = torch.cat([rows, self._ring.points[send(indices[indices >= stored] - stored, run.device)]])
        return Batch(transitions=rows)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._ring.points[: len(self)], "added": self._ring.added}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._ring.points, self._ring.added = state["rows"], state["added"]
