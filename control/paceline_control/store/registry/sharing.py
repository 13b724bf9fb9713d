"""What a project's members lack of the things that some jobs were made from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, select

from paceline_control.store.accounts.projects import find_project, seen_by
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.database import Database
from paceline_control.store.models import Dataset, Input, InputKind, Job, Sweep


class Unshared(NamedTuple):
    row: Job | Sweep | Dataset
    may_share: bool
    """It is the caller's, and private. To move it from another project would take it away from that one's members."""


def unshared(database: Database, caller: str, project: str, ids: Sequence[str]) -> list[Unshared]:
    """Of these jobs and sweeps and their own inputs, those that the caller sees and that are not in the project."""
    with database.read() as session:
        find_project(session, project, caller)
        jobs = select(Job.id).where(Job.id.in_(ids) | Job.sweep.in_(ids), seen_by(session, caller, Job))
        sweeps = select(Sweep.id).where(Sweep.id.in_(ids), seen_by(session, caller, Sweep))
        theirs = (Input.job_id.in_(jobs) | Input.sweep_id.in_(sweeps)) & Input.through_job_id.is_(None)

        parents = select(Input.source_job_id).where(theirs)
        related = Job.id.in_(ids) | Job.id.in_(parents)
        # A sweep's jobs move only with it.
        of_sweeps = Sweep.id.in_(select(Job.sweep).where(related)) | Sweep.id.in_(ids)
        # Every user has their own copy of a hub's model, which is stored as ID@COMMIT.
        of_hub = (Input.kind == InputKind.BASE) & Dataset.name.contains("@")
        read = select(Dataset.id).join(Input, Input.dataset_id == Dataset.id).where(theirs, ~of_hub).correlate(None)
        conditions: dict[Any, ColumnElement[bool]] = {
            Sweep: of_sweeps | Sweep.id.in_(select(Input.source_sweep_id).where(theirs)),
            Job: related & Job.sweep.is_(None),
            Dataset: Dataset.id.in_(read),
        }
        found: list[Unshared] = []
        for table, condition in conditions.items():
            outside = condition, table.project.is_distinct_from(project), seen_by(session, caller, table)
            for row in session.scalars(select(table).where(*outside).order_by(table.number)):
                found.append(Unshared(row, caller in (ADMIN, row.owner) and not row.project))
        return found
