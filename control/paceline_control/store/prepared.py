"""Keeps work whose cost a user decides, such as parsing a spec, out of write transactions, for which others wait."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

from sqlalchemy.orm import Session

from paceline.errors import ConflictError, PacelineError
from paceline.spec import WorkloadSpec, parse_job
from paceline_control.store.database import Database
from paceline_control.store.models import Job

MAX_RUNS = 120
"""A script may have 100 inputs, each from a job whose spec is needed."""

Result = TypeVar("Result")


class _UnpreparedError(Exception):
    def __init__(self, key: object, call: Callable[[], object]) -> None:
        self.key, self.call = key, call


class Transactions:
    """Runs transactions that share the results of their `prepared` calls."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._results: dict[object, object] = {}

    def read(self, work: Callable[[Session], Result]) -> Result:
        """What it prepares is there for a later `write`."""
        return self._run(self._database.read, work)

    def write(self, work: Callable[[Session], Result]) -> Result:
        """Where `work` needs a new result, it is rolled back, and run again once that result is there."""
        return self._run(self._database.write, work)

    def _run(self, begin: Callable[[], AbstractContextManager[Session]], work: Callable[[Session], Result]) -> Result:
        for _ in range(MAX_RUNS):
            try:
                with begin() as session:
                    session.info["prepared"] = self._results
                    return work(session)
            except _UnpreparedError as wanted:
                try:
                    self._results[wanted.key] = wanted.call()
                except PacelineError as refusal:
                    self._results[wanted.key] = refusal
        raise ConflictError("what this request depends on keeps changing; try again")


def prepared(session: Session, function: Callable[..., Result], *arguments: object) -> Result:
    """What a pure function returns or raises. In one of `Transactions`, it is called with no lock held.

    The arguments must be values that their `repr` tells apart, and so not rows.
    """
    if (results := session.info.get("prepared")) is None:
        return function(*arguments)
    if (key := (function, repr(arguments))) not in results:
        raise _UnpreparedError(key, partial(function, *arguments))
    result: Any = results[key]
    if isinstance(result, PacelineError):
        raise result
    return result  # type: ignore[no-any-return]


def note_spec(session: Session, job: Job, spec: WorkloadSpec) -> None:
    """For a job that has just been added, whose children may follow in the same transaction."""
    session.info.get("prepared", {})[parse_job, repr((job.spec,))] = spec


def spec_of(session: Session, job: Job) -> WorkloadSpec:
    return prepared(session, parse_job, job.spec)
