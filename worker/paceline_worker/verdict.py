"""How a worker's share of an attempt ended."""

from dataclasses import dataclass

from paceline.store.states import Outcome

MAX_MESSAGE = 2000


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome | None = None
    """None where this worker has nothing to add to what the others will say."""
    message: str | None = None
    error_kind: str | None = None

    def worse(self, other: "Verdict") -> "Verdict":
        return other if other.outcome and other.outcome.outranks(self.outcome) else self


class EndedEarlyError(Exception):
    """The share is over before its ranks have started."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.message)
        self.verdict = verdict
