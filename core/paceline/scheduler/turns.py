"""The order in which waiting jobs are looked at: by priority; then users take turns; then each user's by age.

Placements are numbered. A job that comes to the front of its owner's line takes the number of that user's latest
placement as its *turn*, and the lowest turn goes first. It keeps the turn while it waits, so a large job does not
lose its place when its owner's small ones fill the gaps.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter


@dataclass(frozen=True, slots=True)
class Waiting:
    id: str
    priority: int
    submitted_at: float
    queued_at: float
    devices: int
    accelerator: str
    platform: str | None = None
    owner: str = ""
    turn: int | None = None


class Line:
    def __init__(self, waiting: Iterable[Waiting], turns: Mapping[str, int]) -> None:
        """`turns` has each user's latest placement."""
        self.latest = max(turns.values(), default=0)
        self._turns = defaultdict(int, turns)
        self._by_priority: dict[int, dict[str, deque[Waiting]]] = defaultdict(lambda: defaultdict(deque))
        for job in sorted(waiting, key=attrgetter("submitted_at")):
            self._by_priority[job.priority][job.owner].append(job)

    def __iter__(self) -> Iterator[tuple[Waiting, int]]:
        """Each job with its turn. Serving one sends the rest of its owner's to the back."""
        for _, lines in sorted(self._by_priority.items(), reverse=True):
            fronts = sorted(self._place(line[0]) for line in lines.values())
            while fronts:
                turn, _, owner = heapq.heappop(fronts)
                yield lines[owner].popleft(), turn
                if lines[owner]:
                    heapq.heappush(fronts, self._place(lines[owner][0]))

    def serve(self, job: Waiting) -> int:
        """The number of this placement."""
        self.latest += 1
        self._turns[job.owner] = self.latest
        return self.latest

    def _place(self, job: Waiting) -> tuple[int, float, str]:
        return self._turns[job.owner] if job.turn is None else job.turn, job.submitted_at, job.owner
