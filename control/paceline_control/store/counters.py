"""Totals for the whole cluster. They are rows, as any process may add to them, and they outlast the jobs."""

import bisect
from collections import defaultdict

from sqlalchemy import event, select
from sqlalchemy.orm import Session

from paceline_control.store.database import upsert
from paceline_control.store.models import Counter

SECONDS = (0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 14_400.0, 86_400.0, float("inf"))
"""The upper bounds of a histogram's buckets."""
SUM = "sum"


def count(session: Session, name: str, label: str = "", amount: float = 1) -> None:
    """Add to a total, if the transaction commits."""
    if "counters" not in session.info:
        session.info["counters"] = defaultdict(float)
        event.listen(session, "before_commit", _write)
    session.info["counters"][name, label] += amount


def observe(session: Session, name: str, seconds: float) -> None:
    count(session, name, str(SECONDS[bisect.bisect_left(SECONDS, seconds)]))
    count(session, name, SUM, seconds)


def totals(session: Session) -> dict[str, dict[str, float]]:
    """By name, and then by label."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for counter in session.scalars(select(Counter)):
        found[counter.name][counter.label] = counter.value
    return found


def _write(session: Session) -> None:
    # Last of all, and in one order, so that no two transactions can wait for each other's totals.
    session.flush()
    for (name, label), amount in sorted(session.info["counters"].items()):
        upsert(session, Counter, {"name": name, "label": label, "value": amount}, {"value": Counter.value + amount})
