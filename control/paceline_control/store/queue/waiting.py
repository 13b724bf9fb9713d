"""Jobs and sweeps that wait for their parents. Their rows of `inputs` say for which."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Select, func, select, update
from sqlalchemy.orm import Session, aliased

from paceline.errors import ConflictError, PacelineError, first_few
from paceline.spec import SpecError
from paceline.states import LIVE, ErrorKind, State
from paceline_control.store.accounts.projects import seen_by
from paceline_control.store.models import Input, Job, Sweep

AT_A_TURN = 10
"""Of one parent's children. Then those of the other parents have theirs."""
MOST_NAMED = 3

Child = Job | Sweep
_SOURCE = func.coalesce(Input.source_job_id, Input.source_sweep_id)


class DependencyError(PacelineError):
    """A parent has ended in a way that gives its child nothing."""


def due(session: Session) -> Iterator[str]:
    """The ids of children of which a parent has ended."""
    for table in (Job, Sweep):
        yield from dict.fromkeys(session.scalars(_due_among(table)))


@cache
def _due_among(table: type[Child]) -> Select[Any]:
    """Made once, as that takes far longer than running it, which an idle API does four times a second."""
    job, sweep = aliased(Job), aliased(Sweep)
    place = func.row_number().over(partition_by=_SOURCE, order_by=table.number).label("place")
    rows = (
        select(table.id, place)
        .select_from(Input)
        .join(table)
        .outerjoin(job, (job.id == Input.source_job_id) & job.state.in_(LIVE))
        .outerjoin(sweep, (sweep.id == Input.source_sweep_id) & sweep.state.in_(LIVE))
        .where(Input.awaited, job.id.is_(None), sweep.id.is_(None), table.state == State.QUEUED)
        .subquery()
    )
    return select(rows.c.id).where(rows.c.place <= AT_A_TURN).order_by(rows.c.place)


def _of(child: Child) -> ColumnElement[bool]:
    return (Input.job_id if isinstance(child, Job) else Input.sweep_id) == child.id


def reason(session: Session, child: Child) -> str | None:
    """Why it must wait, if it must. Raises DependencyError if it would wait in vain."""
    awaited = select(_SOURCE).where(_of(child), Input.awaited)
    found: dict[str, Any] = {}
    for table in (Job, Sweep):
        seen = select(table.id, table.name, table.state, table.project).where(seen_by(session, child.owner, table))
        found |= {each.id: each for each in session.execute(seen.where(table.id.in_(awaited)))}
    names = {}
    for parent_id in session.scalars(awaited.order_by(Input.number)):
        if not (parent := found.get(parent_id)):
            raise DependencyError(f"{parent_id} was deleted, or is no longer shared with {child.owner}")
        # Whoever sees the child reads this.
        name = f'{parent.id} ("{parent.name}")' if child.project in (None, parent.project) else parent.id
        if parent.state in LIVE:
            names[parent.id] = name
        elif parent.state is not State.SUCCEEDED:
            fate = "failed" if parent.state is State.FAILED else "was cancelled"
            raise DependencyError(f"it waits for {name}, which {fate}; resume that, and then this")
    if not names:  # its rows stay as they are, so that it is due until it has been released
        return None
    session.execute(update(Input).where(_of(child), Input.awaited, _SOURCE.not_in(names)).values(awaited=False))
    return f"waiting for {first_few(list(names.values()), MOST_NAMED)}"


def set_awaited(session: Session, child: Child, awaited: bool) -> None:
    """A child that has ended awaits nothing, and one that is resumed awaits all that it has not been given."""
    unpinned = (_of(child), Input.checkpoint_id.is_(None), Input.dataset_id.is_(None))
    session.execute(update(Input).where(*unpinned).values(awaited=awaited))


def again(session: Session, child: Child) -> str | None:
    """For a child that is resumed before it has run. Returns why it must wait."""
    set_awaited(session, child, True)
    try:
        return reason(session, child)
    except DependencyError as error:
        raise ConflictError(f"{child.id} cannot be resumed: {error}") from None


def kind_of(refusal: SpecError) -> ErrorKind:
    """For a child that would have been refused, had it been submitted when its parents ended."""
    if any(text.startswith(("no job ", "no sweep ")) for text in refusal.problems.values()):
        return "dependency"
    return "environment" if refusal.problems.keys() & {"secrets", "image_secret"} else "data"
