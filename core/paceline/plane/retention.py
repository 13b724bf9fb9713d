"""Which of a job's checkpoints are kept. A worker does not even upload the others."""

from collections.abc import Sequence
from typing import Protocol, TypeVar


class Ranked(Protocol):
    @property
    def improved(self) -> bool: ...

    @property
    def step(self) -> int: ...


Kept = TypeVar("Kept", bound=Ranked)


def best_of(checkpoints: Sequence[Kept]) -> Kept | None:
    """Of checkpoints in the order in which they were made, the best; the latest, if none has been scored."""
    return next((each for each in reversed(checkpoints) if each.improved), checkpoints[-1] if checkpoints else None)


def surplus(checkpoints: Sequence[Kept], keep_last: int) -> list[Kept]:
    """Nor is the furthest let go of, which is an earlier one if a script has started again from its beginning."""
    best, furthest = best_of(checkpoints), max(reversed(checkpoints), key=lambda each: each.step, default=None)
    return [each for each in checkpoints[:-keep_last] if each is not best and each is not furthest]
