"""The name, project, tags and notifications of a job or a sweep. All but the name are kept apart from its spec."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from sqlalchemy import BindParameter, ColumnElement, String, bindparam, delete, exists, insert, literal, select
from sqlalchemy.orm import Session

from paceline.errors import unknown
from paceline.spec import SpecError
from paceline.spec.labels import LabelChanges, LabelsSpec
from paceline_control.store.accounts.projects import check_member, seen_by
from paceline_control.store.models import Channel, Job, Json, Sweep, Tag
from paceline_control.store.registry import holds

MIN_ID_CHARACTERS = 4
"""Fewer would find many ids by chance."""


def folded(text: str) -> str:
    """For a search in any letter case. The databases' own functions fold only ASCII, or depend on their locale."""
    return unicodedata.normalize("NFKC", text).casefold()


def matches(search: str) -> ColumnElement[bool]:
    found = Job.folded_name.contains(text := folded(search.strip()), autoescape=True)
    if len(text) < MIN_ID_CHARACTERS:
        return found
    return found | Job.id.contains(text, autoescape=True) | Job.sweep.startswith(text, autoescape=True)


def find_sweeps(session: Session, caller: str, search: str | None, tags: Sequence[str]) -> BindParameter[Any]:
    """The ids of those that match, for `in_`. Sweeps are few beside jobs, so their names and tags have no index."""
    text = folded((search or "").strip())
    rows = session.execute(select(Sweep.id, Sweep.name, Sweep.tags).where(seen_by(session, caller, Sweep)))
    by_id = len(text) >= MIN_ID_CHARACTERS
    found = [
        row.id
        for row in rows
        if set(tags) <= set(row.tags) and (text in folded(row.name) or (by_id and text in row.id))
    ]
    return bindparam(None, found, String, expanding=True, literal_execute=True)  # as parameters are limited in number


def has_tag(tag: str) -> ColumnElement[bool]:
    return exists().where(Tag.job_id == Job.id, Tag.tag == tag)


def check(session: Session, owner: str, spec: LabelsSpec) -> None:
    check_member(session, owner, spec.project)
    if spec.notify and not session.get(Channel, spec.notify.channel):
        names = session.scalars(select(Channel.name).order_by(Channel.name)).all()
        advice = "" if names else " The administrator makes one with `paceline channels set`."
        raise SpecError({"notify.channel": f"there is {unknown('channel', spec.notify.channel, names)}{advice}"})


def columns(spec: LabelsSpec) -> Json:
    return {"project": spec.project, "tags": spec.tags, "notify": spec.notify and spec.notify.model_dump()}


def change(session: Session, caller: str, row: Job | Sweep, changes: LabelChanges) -> None:
    named = changes.model_fields_set
    if "project" in named and changes.project != row.project:
        check_member(session, caller, changes.project)
        jobs = select(Job.id).where((Job.id == row.id) | (Job.sweep == row.id))
        holds.check_may_leave(session, jobs, row.project, changes.project)
        row.project = changes.project
    if "name" in named:
        row.name, row.spec = changes.name, row.spec | {"name": changes.name}
    if "tags" in named:
        row.tags = changes.tags
    row.revision += 1


def index_tags(session: Session, jobs: ColumnElement[bool], tags: Sequence[str]) -> None:
    """Have the filter find these jobs by these tags, and by no others."""
    session.execute(delete(Tag).where(Tag.job_id.in_(select(Job.id).where(jobs))))
    for tag in tags:
        session.execute(insert(Tag).from_select(["job_id", "tag"], select(Job.id, literal(tag)).where(jobs)))
