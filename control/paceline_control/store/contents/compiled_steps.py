"""A job's compiled steps, which spare its later attempts the compiler. Nothing else ever gets them."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.plane.records import MAX_STEP_BYTES, MAX_STEPS, StoredStep
from paceline_control.store.accounts import quotas
from paceline_control.store.accounts.users import find_user
from paceline_control.store.contents import garbage
from paceline_control.store.models import CompiledStep, Job, Json, Worker, WorkerToken


def for_worker(session: Session, job: Job, worker: Worker, platform: str) -> Json:
    """They are native code, so one that came with a token goes to no machine that lacks that token."""
    trusted = CompiledStep.maker.in_(["", _maker(session, worker)])
    query = select(CompiledStep).where(CompiledStep.job_id == job.id, CompiledStep.platform == platform, trusted)
    return {step.name: step.file for step in session.scalars(query.order_by(CompiledStep.maker))}


def add(session: Session, job: Job, worker: Worker, platform: str, stored: StoredStep) -> None:
    """It replaces one of its name, which may be damaged. One that does not fit is dropped, and pauses no job."""
    prefix = f"{garbage.attempt_prefix(job.id, job.attempt)}/compiled-"
    if not (stored.key.startswith(prefix) and garbage.is_of_job(stored.key, job.id)):
        return
    file, maker = stored.model_dump(include={"size", "sha256", "key"}), _maker(session, worker)
    others = list(session.scalars(select(CompiledStep).where(CompiledStep.job_id == job.id)))
    for step in [each for each in others if (each.name, each.maker) == (stored.name, maker)]:
        others.remove(step)
        _remove(session, job, step)
    room = quotas.room_left(session, find_user(session, job.owner))
    is_small = len(others) < MAX_STEPS and stored.size + sum(each.file["size"] for each in others) <= MAX_STEP_BYTES
    if maker is not None and is_small and (room is None or stored.size < room):
        session.add(CompiledStep(job_id=job.id, name=stored.name, maker=maker, platform=platform, file=file))
        job.stored_bytes += stored.size
    else:
        garbage.discard_files(session, {stored.name: file})


def remove_all(session: Session, job: Job) -> None:
    for step in session.scalars(select(CompiledStep).where(CompiledStep.job_id == job.id)).all():
        _remove(session, job, step)


def _remove(session: Session, job: Job, step: CompiledStep) -> None:
    session.delete(step)
    job.stored_bytes = max(0, job.stored_bytes - step.file["size"])
    garbage.discard_files(session, {step.name: step.file})


def _maker(session: Session, worker: Worker) -> str | None:
    """By its hash, as a revoked token's name may be given to a new one. None if it has been revoked."""
    return session.scalar(select(WorkerToken.sha256).where(WorkerToken.name == worker.token)) if worker.token else ""
