"""Fair share: queued jobs are served by priority, then round-robin between users, then by age for each user.

Placements are numbered. A job that comes to the front of its owner's queue takes the number of that user's latest
placement as its *turn*, and the lowest turn goes first. It keeps the turn while it waits, so a large job does not
lose its place when its owner's small ones fill the gaps.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter

from paceline_control.scheduler.fit import ANY, Needs


@dataclass(frozen=True, slots=True)
class QueuedJob:
    id: str
    priority: int
    submitted_at: float
    queued_at: float
    devices: int
    accelerator: str
    platform: str | None = None
    """The one that it must stay on to keep its bits."""
    owner: str = ""
    turn: int | None = None
    min_devices: int | None = None
    needs: Needs = ANY


class FairShareQueue:
    def __init__(self, waiting: Iterable[QueuedJob], turns: Mapping[str, int]) -> None:
        """`turns` has each user's latest placement."""
        self.latest = max(turns.values(), default=0)
        self.turns = defaultdict(int, turns)
        self._by_priority: dict[int, dict[str, deque[QueuedJob]]] = defaultdict(lambda: defaultdict(deque))
        for job in sorted(waiting, key=attrgetter("submitted_at")):
            self._by_priority[job.priority][job.owner].append(job)

    def __iter__(self) -> Iterator[tuple[QueuedJob, int]]:
        """Each job with its turn. Serving one sends the rest of its owner's to the back."""
        for _, queues in sorted(self._by_priority.items(), reverse=True):
            fronts = sorted(self._place(queue[0]) for queue in queues.values())
            while fronts:
                turn, _, owner = heapq.heappop(fronts)
                yield queues[owner].popleft(), turn
                if queues[owner]:
                    heapq.heappush(fronts, self._place(queues[owner][0], turn))

    def serve(self, job: QueuedJob) -> int:
        """The number of this placement."""
        self.latest += 1
        self.turns[job.owner] = self.latest
        return self.latest

    def _place(self, job: QueuedJob, ahead: int = 0) -> tuple[int, float, str]:
        """With an earlier turn than its owner's job `ahead` of it, it would preempt jobs that then start first."""
        return max(ahead, self.turns[job.owner] if job.turn is None else job.turn), job.submitted_at, job.owner
