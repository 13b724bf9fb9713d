"""Checkpoints that are the union of a folder on each of a job's workers. One is listed when all parts are stored."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.store import checkpoints, garbage
from paceline.store.models import CheckpointPart, Job, Json


def add(session: Session, job: Job, node: int, serial: int, fields: Json) -> Json | None:
    """Returns the fields of the checkpoint that this part completes, unless its files are those of the latest."""
    session.add(CheckpointPart(job_id=job.id, serial=serial, node=node, fields=fields))
    parts = _of_job(session, job)
    if len(same := [part.fields for part in parts if part.serial == serial]) < len(job.workers):
        return None
    # Each worker's latest part stays, as its next one refers to those files.
    for older in (part for part in parts if part.serial < serial):
        garbage.discard_files(session, older.fields["prefix"], older.fields["files"], [each["files"] for each in same])
        session.delete(older)
    whole, listed = _union(same), checkpoints.of_job(session, job.id)
    if _hashes(whole["files"]) == _hashes(listed[-1].files if listed else {}) or not whole["files"]:
        return None
    return whole


def _of_job(session: Session, job: Job) -> Sequence[CheckpointPart]:
    query = select(CheckpointPart).where(CheckpointPart.job_id == job.id)
    return session.scalars(query.order_by(CheckpointPart.node)).all()


def _hashes(files: Json) -> dict[str, str]:
    return {name: file["sha256"] for name, file in files.items()}


def _union(parts: list[Json]) -> Json:
    """Every worker began with the same files. What any has changed or deleted counts, and the first worker most."""
    everywhere = set.intersection(*(set(part["files"]) for part in parts))
    files = {name: file for name, file in parts[0]["files"].items() if name in everywhere}
    details: Json = {}
    for part in reversed(parts):
        untouched = set(part["untouched"])
        files |= {name: file for name, file in part["files"].items() if name not in untouched}
        for key, value in part["details"].items():
            details[key] = details.get(key, {}) | value if isinstance(value, dict) else value
    first = {key: value for key, value in parts[0].items() if key != "untouched"}
    return first | {"files": dict(sorted(files.items())), "details": details}
