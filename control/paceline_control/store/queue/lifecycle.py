"""Every change of a job's state. The caller holds the lock on the job's row."""

import logging
from collections.abc import Collection, Mapping

from sqlalchemy import delete, event, select
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, NotFoundError
from paceline.logs import fields
from paceline.spec import WorkloadSpec
from paceline.spec.labels import LABELS
from paceline.states import ENDED, MOVES, WARNINGS, Outcome, State, Stop
from paceline_control.store import counters
from paceline_control.store.accounts import notifications, usage
from paceline_control.store.accounts.projects import seen_by
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.contents import compiled_steps, garbage
from paceline_control.store.database import now
from paceline_control.store.models import Allocation, Attempt, Checkpoint, CheckpointShard, Event, Job, Prefetch
from paceline_control.store.queue import doubts, waiting

log = logging.getLogger(__name__)

MAX_FAILURES = 3
BACKOFF_SECONDS = 3.0
"""The wait before the next attempt, for each failure in a row after the first."""
_WEIGHTS: dict[Outcome | None, float] = {Outcome.VANISHED: 1 / 2, Outcome.CUT_OFF: 1 / 2, Outcome.RECLAIMED: 1 / 16}
"""A machine's fault counts for less than a failure. It does count, because a job can take its machine down."""

_STOPPING = {
    Stop.PREEMPT: "saving a checkpoint, to make room for another job",
    Stop.RESIZE: "saving a checkpoint, to go on with another number of devices",
    Stop.PAUSE: "saving a checkpoint, to pause",
    Stop.CANCEL: "ending its ranks, to cancel",
}
_EVENTS = {Stop.PREEMPT: "preempted", Stop.RESIZE: "resizing"}


def find_job(session: Session, job_id: str, *, caller: str = ADMIN, lock: bool = False) -> Job:
    """To `caller`, a job that is neither theirs nor in one of their projects does not exist."""
    query = select(Job).where(Job.id == job_id, seen_by(session, caller, Job))
    if lock:
        query = query.with_for_update(key_share=True).execution_options(populate_existing=True)
    if not (job := session.scalar(query)):
        raise NotFoundError(f'no job "{job_id}"')
    return job


def set_spec(job: Job, spec: WorkloadSpec) -> None:
    job.spec = spec.model_dump(mode="json", exclude=set(LABELS)) | {"name": job.name}
    job.kind = spec.kind
    job.priority = spec.priority
    job.devices, job.min_devices = spec.resources.devices, spec.resources.min_devices
    job.accelerator = spec.resources.accelerator
    needs = spec.resources.model_dump(mode="json", include={"require", "gpu_memory", "memory", "cpus", "max_workers"})
    needs |= {"image": True} if "image" in job.spec else {}
    job.needs = (needs | {"own_code": True} if spec.factories() else needs) or None


def add_event(session: Session, job: Job, kind: str, message: str, step: int | None = None) -> None:
    step = job.progress.get("step", 0) if step is None else step
    session.add(Event(job_id=job.id, attempt=job.attempt, step=step, kind=kind, message=message, time=now(session)))
    job.revision += 1
    if kind in WARNINGS:
        doubts.add(job, kind, message)
    about = fields(job=job.id, attempt=job.attempt, user=job.owner, event=kind, step=step)
    if "events" not in session.info:
        session.info["events"] = []
        event.listen(session, "after_commit", _log_events)
    session.info["events"].append((message, about))


def _log_events(session: Session) -> None:
    for message, about in session.info["events"]:
        log.info("%s", message, extra=about)


def move(session: Session, job: Job, state: State, kind: str, message: str) -> None:
    if state not in MOVES[job.state]:
        raise ConflictError(f"the job is {job.state}, so it cannot become {state}")
    job.state, job.reason, job.stop = state, None, None
    job.finished_at = now(session) if state in ENDED else None
    if state is State.QUEUED:
        job.queued_at = now(session)
        doubts.drop_verdicts(job)
    if state in ENDED:
        counters.count(session, "jobs_ended", state)
        compiled_steps.remove_all(session, job)
    if state in ENDED and job.waits:
        waiting.set_awaited(session, job, False)
    if state is not State.STOPPING:
        job.progress = job.progress | {"eta_seconds": 0.0 if state is State.SUCCEEDED else None, "preparing": None}
    if (job.needs or {}).get("image"):
        _end_prefetches(session, job)
    add_event(session, job, kind, message)
    notifications.announce(session, job)


def _end_prefetches(session: Session, job: Job) -> None:
    """But for those under way on the workers where it now starts, as its attempt would only begin them anew."""
    ending = delete(Prefetch).where(Prefetch.job_id == job.id)
    if job.state is State.RUNNING:
        its_workers = select(Allocation.worker_id).where(Allocation.job_id == job.id)
        ending = ending.where(Prefetch.claim.is_(None) | Prefetch.worker_id.not_in(its_workers))
    session.execute(ending)


def cancel(session: Session, job: Job, message: str = "Cancelled.") -> None:
    """For a job that has not ended."""
    if job.state in (State.QUEUED, State.PAUSED):
        move(session, job, State.CANCELLED, "cancelled", message)
    elif job.stop is not Stop.CANCEL:
        ask_to_stop(session, job, Stop.CANCEL, "Asked to cancel.")


def pause(session: Session, job: Job, message: str = "Asked to pause.") -> None:
    """For a job that is not at rest, and is not being cancelled."""
    if job.state is State.QUEUED:
        move(session, job, State.PAUSED, "paused", "Paused while it waited.")
    elif job.stop is not Stop.PAUSE:
        ask_to_stop(session, job, Stop.PAUSE, message)


def ask_to_stop(session: Session, job: Job, stop: Stop, message: str) -> None:
    ask_each_to_stop(session, stop, {job: message})


def ask_each_to_stop(session: Session, stop: Stop, messages: Mapping[Job, str]) -> None:
    """Their workers learn of this from their next heartbeat."""
    for job, message in messages.items():
        move(session, job, State.STOPPING, _EVENTS.get(stop, "stopping"), message)
        job.stop, job.reason = stop, _STOPPING[stop]
    _withdraw_unclaimed(session, messages.keys(), Outcome.STOPPED)


def end_allocation(
    session: Session,
    job: Job,
    worker_id: str,
    outcome: Outcome | None,
    message: str | None = None,
    error_kind: str | None = None,
) -> None:
    """Free a worker's devices. The attempt is over once every worker's are free."""
    session.execute(delete(Allocation).where(Allocation.job_id == job.id, Allocation.worker_id == worker_id))
    usage.end(session, job.id, worker_id)
    attempt = session.get_one(Attempt, (job.id, job.attempt))
    if outcome and outcome.outranks(attempt.outcome):
        attempt.outcome, attempt.message, attempt.error_kind = outcome, message, error_kind
    _withdraw_unclaimed(session, [job], Outcome.UNCLAIMED)


def _withdraw_unclaimed(session: Session, jobs: Collection[Job], outcome: Outcome) -> None:
    theirs = Allocation.job_id.in_([job.id for job in jobs])
    session.execute(delete(Allocation).where(theirs, Allocation.claim.is_(None)))
    live = set(session.scalars(select(Allocation.job_id).where(theirs)))
    for job in (job for job in jobs if job.id not in live):
        attempt = session.get_one(Attempt, (job.id, job.attempt))
        attempt.outcome = attempt.outcome or outcome
        if not _close_shards(session, job) and attempt.outcome is Outcome.FINISHED:
            attempt.outcome, attempt.message = Outcome.LOST, "a worker could not store its shard of the output"
        attempt.ended_at = now(session)
        counters.count(session, "attempts", attempt.outcome)
        garbage.discard_attempt(session, job.id, job.attempt)
        _settle(session, job, attempt)


def _close_shards(session: Session, job: Job) -> bool:
    """Returns whether the attempt's last checkpoint, if it had one, has all of its shards."""
    theirs = delete(CheckpointShard).where(CheckpointShard.job_id == job.id).returning(CheckpointShard)
    rows = sorted(session.scalars(theirs), key=lambda row: row.serial)
    for row in rows:
        garbage.discard_files(session, row.fields["files"])
    return not rows or sum(row.serial == rows[-1].serial for row in rows) == rows[-1].shards


def _settle(session: Session, job: Job, attempt: Attempt) -> None:
    if attempt.checkpointed:
        job.failures = 0
    cause = attempt.message or "its workers gave it up"
    if job.stop is Stop.CANCEL:
        move(session, job, State.CANCELLED, "cancelled", "Cancelled; its devices are free.")
    elif attempt.outcome is Outcome.FINISHED:
        move(session, job, State.SUCCEEDED, "succeeded", doubts.review_output(session, job))
    elif attempt.outcome is Outcome.FAILED:
        fail(session, job, attempt.error_kind or "internal", cause)
    elif job.stop is Stop.PAUSE:
        move(session, job, State.PAUSED, "paused", f"Paused. It will go on {_restart_point(session, job)}.")
    elif job.stop in (Stop.PREEMPT, Stop.RESIZE):
        move(session, job, State.QUEUED, "requeued", f"Back in the queue, {_restart_point(session, job, 'at')}.")
    elif attempt.outcome in (Outcome.STOPPED, Outcome.UNCLAIMED, Outcome.DEVICE_FAULT, Outcome.UNFIT):
        message = f"Back in the queue, {_restart_point(session, job, 'at')}: {cause.removesuffix('.')}."
        move(session, job, State.QUEUED, "handed_back", message)
    else:
        _retry(session, job, attempt, cause)


def _retry(session: Session, job: Job, attempt: Attempt, cause: str) -> None:
    if not attempt.checkpointed:
        job.failures += _WEIGHTS.get(attempt.outcome, 1)
    tries = "Too many attempts in a row made no new checkpoint"
    if job.failures < MAX_FAILURES:
        delay = BACKOFF_SECONDS * max(0, job.failures - 1)
        when = f" in {delay:g} s" if delay else ""
        message = f"Attempt {job.attempt} was lost: {cause}. Trying again{when}, {_restart_point(session, job)}."
        move(session, job, State.QUEUED, "retrying", message)
        job.queued_at += delay
    elif attempt.outcome is Outcome.KILLED:
        fail(session, job, "out_of_memory", f"{tries}; in the last, {cause}.")
    else:
        fail(session, job, "retries_exhausted", f"{tries}; in the last, {cause}.")


def fail(session: Session, job: Job, kind: str, message: str) -> None:
    job.error = {"kind": kind, "message": message}
    move(session, job, State.FAILED, "failed", f"Failed ({kind}): {message}")


def _restart_point(session: Session, job: Job, preposition: str = "from") -> str:
    steps = select(Checkpoint.step).where(Checkpoint.job_id == job.id).order_by(Checkpoint.number.desc())
    step = session.scalar(steps.limit(1))
    if job.kind == "script":  # it gets its files back, and may or may not resume from them
        return "with no checkpoint" if step is None else "with its checkpoint" + (f" of step {step}" if step else "")
    return f"{preposition} step {step or 0}"
