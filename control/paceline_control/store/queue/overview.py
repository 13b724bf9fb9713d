"""Jobs and sweeps in one list, in which a sweep stands for its jobs."""

import heapq
from collections.abc import Sequence
from itertools import islice

from sqlalchemy import ColumnElement, exists

from paceline_control.store.accounts.projects import seen_by
from paceline_control.store.database import Database
from paceline_control.store.models import Job, Sweep
from paceline_control.store.pages import Page, Window, equal_to, read_page
from paceline_control.store.queue import labels, sweeps

_CURSOR_BASE = 10**8
"""A cursor holds two: that of the jobs, and in its last eight digits that of the sweeps."""


def page(
    database: Database,
    caller: str,
    window: Window,
    search: str | None,
    tags: Sequence[str],
    state: str | None,
    kind: str | None,
    **equal: str | None,
) -> Page[Job | Sweep]:
    """Newest first. A sweep's job is listed only if the search or the tags find it, and do not find the sweep."""
    with database.read() as session:
        of_sweeps = [seen_by(session, caller, Sweep), *equal_to(Sweep, equal), sweeps.is_in(state)]
        of_jobs = [seen_by(session, caller, Job), *equal_to(Job, equal | {"state": state, "kind": kind})]
        apart: ColumnElement[bool] = Job.sweep.is_(None)
        if search or tags:
            found = labels.find_sweeps(session, caller, search, tags)
            of_sweeps.append(Sweep.id.in_(found))
            of_jobs += [*map(labels.has_tag, tags), *([labels.matches(search)] if search else [])]
            apart |= Job.sweep.not_in(found)
        if kind not in (None, "sweep"):
            of_sweeps.append(exists().where(Job.sweep == Sweep.id, Job.kind == kind))
        cursors = (None, None) if window.cursor is None else divmod(window.cursor, _CURSOR_BASE)
        lists = [
            read_page(session, key, conditions, Window(window.limit + 1, cursor), newest_first=True).items
            for key, conditions, cursor in zip(
                (Job.number, Sweep.number), ([*of_jobs, apart], of_sweeps), cursors, strict=True
            )
        ]
    shown = list(islice(heapq.merge(*lists, key=lambda row: -row.created_at), window.limit))
    taken = set(shown)
    of_job, of_sweep = (next((row.number + 1 for row in rows if row not in taken), 0) for rows in lists)
    return Page(shown, of_job * _CURSOR_BASE + of_sweep or None)
