"""How a worker's part of an attempt ended."""

import traceback
from dataclasses import dataclass

from paceline.states import ErrorKind, Outcome

MAX_MESSAGE = 2000


def describe(error: BaseException) -> str:
    """The error's class and text, even if its `__str__` raises."""
    return f"{type(error).__name__}: {traceback.TracebackException.from_exception(error, limit=0)}"


@dataclass(frozen=True)
class ExitStatus:
    outcome: Outcome | None = None
    """None where this worker has nothing to add to what the others will say."""
    message: str | None = None
    error_kind: ErrorKind | None = None

    def worse(self, other: "ExitStatus") -> "ExitStatus":
        return other if other.outcome and other.outcome.outranks(self.outcome) else self


class EndedEarlyError(Exception):
    """The attempt is over for this worker before its workload has started."""

    def __init__(
        self, outcome: Outcome | None, message: str | None = None, error_kind: ErrorKind | None = None
    ) -> None:
        super().__init__(message)
        self.status = ExitStatus(outcome, message, error_kind)
