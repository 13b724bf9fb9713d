"""What a trial's jobs have scored by a rung. Whatever they did after it, before they paused, does not count."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.plane.retention import best_of
from paceline.states import TrialState
from paceline_control.store.contents import checkpoints
from paceline_control.store.models import Metrics, Trial


@dataclass
class Score:
    best: float | None = None
    is_finite: bool = True
    """Whether its latest value is."""
    reached: bool = False
    names: set[str] = field(default_factory=set)
    """Of all that it reported."""


def score(session: Session, job_id: str, metric: str, mode: str, rung: int | None) -> Score:
    found, latest = Score(), None
    rows = select(Metrics.epoch, Metrics.values).where(Metrics.job_id == job_id).order_by(Metrics.number)
    for epoch, values in session.execute(rows).all():
        found.names.update(values)
        if metric in values:
            latest = values[metric]
            known = [each for each in (found.best, values[metric]) if each is not None]
            found.best, found.is_finite = (
                (max if mode == "max" else min)(known, default=None),
                values[metric] is not None,
            )
            found.reached = bool(rung and epoch and epoch >= rung)
            if found.reached:
                break
    # A script may have overwritten its best model, and its result is what can still be downloaded.
    if not rung and (stored := best_of(checkpoints.of_job(session, job_id))) and "watch" in stored.details:
        found.best = stored.metrics.get(metric, latest)
    return found


def ranked(trials: Iterable[Trial], mode: str | None) -> list[Trial]:
    """Those that have a value and have not failed: the furthest first, then the best, then the earliest."""
    sign = -1 if mode == "max" else 1
    scored = [each for each in trials if each.values and each.state not in (TrialState.FAILED, TrialState.CANCELLED)]
    return sorted(scored, key=lambda each: (-len(each.values), sign * each.values[-1], each.number))
