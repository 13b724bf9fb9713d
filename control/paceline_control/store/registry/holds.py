"""What the versions of named models keep from being deleted: the jobs, checkpoints and datasets that made them."""

from collections.abc import Collection
from typing import Any

from sqlalchemy import ColumnElement, Select, select
from sqlalchemy.orm import Session

from paceline.errors import ConflictError
from paceline_control.store.accounts.projects import seen_by
from paceline_control.store.models import ModelVersion, NamedModel, VersionHold

Subjects = Collection[str] | Select[Any]


def held(session: Session, subjects: Collection[str]) -> set[str]:
    return (
        set(session.scalars(select(VersionHold.subject).where(VersionHold.subject.in_(subjects))))
        if subjects
        else set()
    )


def check_deletable(session: Session, subjects: Subjects, caller: str) -> None:
    """The caller has their locks, which adding a version takes too."""
    if needed := _first(session, subjects, seen_by(session, caller, NamedModel)):
        subject, version, model = needed
        advice = f"delete that first, with `paceline models delete {model.name} {version}`"
        raise ConflictError(f'version {version} of the model "{model.name}" was made from {subject}; {advice}')
    if needed := _first(session, subjects):
        advice = "they or the administrator can delete that version"
        raise ConflictError(f"a model of {needed[2].owner} was made from {needed[0]}; {advice}")


def check_may_leave(session: Session, subjects: Subjects, project: str | None, to: str | None) -> None:
    """To a project's members, taking away what its model was made from is the same as deleting it."""
    if project and to != project and (needed := _first(session, subjects, NamedModel.project == project)):
        subject, version, model = needed
        raise ConflictError(
            f'{subject} stays in the project "{project}", as version {version} of its model "{model.name}" was made '
            "from it; move the model or delete that version first"
        )


def _first(session: Session, subjects: Subjects, *more: ColumnElement[bool]) -> tuple[str, int, NamedModel] | None:
    query = (
        select(VersionHold.subject, ModelVersion.version, NamedModel)
        .select_from(VersionHold)
        .join(ModelVersion)
        .join(NamedModel)
    )
    return session.execute(query.where(VersionHold.subject.in_(subjects), *more).limit(1)).first()
