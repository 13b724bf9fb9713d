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


def surplus_of_shards(waiting: Sequence[Kept], serials: Sequence[int], keep_last: int) -> list[Kept]:
    """Of the shards that wait on one worker, with their checkpoints' numbers. The best and the latest stay.

    A checkpoint needs every worker's shard. So those stay whose numbers the highest power of two divides, and workers
    that are behind by different amounts still store some of the same.
    """
    best = best_of(waiting)
    others = [(serial & -serial, serial, at) for at, serial in enumerate(serials[:-1]) if waiting[at] is not best]
    return [waiting[at] for *_, at in sorted(others)[: -max(1, keep_last - 1)]]
