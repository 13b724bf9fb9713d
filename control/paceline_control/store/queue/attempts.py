"""What a worker reads and writes for an attempt. Every write is fenced by the worker's allocation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sqlalchemy import delete, func, or_, select, update
from sqlalchemy.orm import Session

from paceline.errors import NotFoundError
from paceline.plane.interface import Assignment, ListedCheckpoint, SupersededError, Ticket
from paceline.plane.records import Record
from paceline.spec.training.pretrained import BASE_FIELD
from paceline.states import Outcome
from paceline_control.scheduler.platforms import platform_of
from paceline_control.store.accounts import quotas, usage
from paceline_control.store.accounts.users import ADMIN, find_user
from paceline_control.store.contents import checkpoints, compiled_steps, garbage, inputs
from paceline_control.store.database import Database, now, one_at_a_time
from paceline_control.store.models import Allocation, Attempt, Input, Job, Json, Worker
from paceline_control.store.queue import disk_fit, lifecycle, memory_fit
from paceline_control.store.queue.records import AttemptWriter


class Claim:
    """A worker's hold on its allocation of one attempt. Each method is safe to call again after an outage."""

    def __init__(self, database: Database, ticket: Ticket) -> None:
        self._database = database
        self._worker_id, self.job_id, self.attempt, self._token = ticket
        self._allocation = (
            Allocation.job_id == self.job_id,
            Allocation.attempt == self.attempt,
            Allocation.worker_id == self._worker_id,
        )

    def take(self) -> Assignment:
        """Of all who try for one allocation, exactly one gets it. The others get SupersededError."""
        with self._database.write() as session:
            job = lock_job(session, self.job_id)
            free = or_(Allocation.claim.is_(None), Allocation.claim == self._token)
            allocation = session.scalar(
                update(Allocation).where(*self._allocation, free).values(claim=self._token).returning(Allocation)
            )
            if not allocation:
                raise SupersededError
            job.started_at = job.started_at or now(session)
            job.image_digest = image_digest(session, job)
            worker = session.get_one(Worker, self._worker_id)
            usage.begin(session, job, allocation, worker, platform := platform_of(worker, allocation.devices))
            return Assignment(
                spec=job.spec,
                owner=job.owner,
                by_admin=job.owner == ADMIN,
                pins=job.pins,
                pause_at=job.pause_at,
                nodes=len(job.workers),
                node=job.workers.index(worker.name),
                ranks=job.ranks,
                first_rank=allocation.first_rank,
                devices=allocation.devices,
                threads=job.threads or 1,
                checkpoints=[
                    ListedCheckpoint(each.id, each.step, each.seconds, each.details, each.files)
                    for each in checkpoints.of_job(session, job.id)
                ],
                inputs=list(session.scalars(select(Input.field).where(Input.job_id == job.id))),
                room=quotas.room_left(session, find_user(session, job.owner)),
                compiled=compiled_steps.for_worker(session, job, worker, platform),
                image_digest=job.image_digest,
                neighbours=neighbours(session, worker) if (job.needs or {}).get("own_code") else [],
            )

    @staticmethod
    def spec_of(job: Job) -> Json:
        return job.spec

    def check(self) -> None:
        with self._database.read() as session:
            if not session.scalar(select(Allocation.job_id).where(*self._allocation, Allocation.claim == self._token)):
                raise SupersededError

    def job(self) -> Job:
        with self._database.read() as session:
            held = select(Job).join(Allocation).where(*self._allocation, Allocation.claim == self._token)
            if not (job := session.scalar(held)):
                raise SupersededError
            return job

    def rendezvous(self) -> Json | None:
        with self._database.read() as session:
            attempt = session.get(Attempt, (self.job_id, self.attempt))
            return attempt.rendezvous if attempt else None

    def use_base(self, dataset_id: str, lasting: bool, estimates: memory_fit.Estimates) -> None:
        with self._fenced() as writer:
            writer.session.execute(delete(Input).where(Input.job_id == self.job_id, Input.field == BASE_FIELD))
            writer.session.add(
                inputs.row(writer.job.owner, BASE_FIELD, dataset_id, job_id=self.job_id, lasting=lasting)
            )
            if why := memory_fit.learn(writer.session, writer.job, estimates):
                lifecycle.end_allocation(writer.session, writer.job, self._worker_id, Outcome.UNFIT, why)

    def pin_image(self, digest: str) -> str:
        with self._fenced() as writer:
            return pin_image(writer.session, writer.job, digest)

    def write(self, batch: int, records: Sequence[Record]) -> bool:
        with self._fenced(bulk=True) as writer:
            before = writer.job.stored_bytes
            if batch > writer.allocation.batches:
                writer.allocation.batches = batch
                writer.job.revision += 1
                writer.apply(records)
            return writer.job.stored_bytes > before and writer.pause_if_over_quota()

    def end(self, outcome: Outcome | None, message: str | None = None, error_kind: str | None = None) -> None:
        with self._fenced() as writer:
            if outcome is Outcome.UNFIT:
                outcome, error_kind = disk_fit.turn_down(writer.session, writer.job, self._worker_id, message), "data"
            lifecycle.end_allocation(writer.session, writer.job, self._worker_id, outcome, message, error_kind)

    def abandon_objects(self) -> None:
        """Have whatever this attempt stored and could not commit removed."""
        with self._database.write() as session:
            garbage.discard_attempt(session, self.job_id, self.attempt)

    @contextmanager
    def _fenced(self, bulk: bool = False) -> Iterator[AttemptWriter]:
        with self._database.write(bulk) as session:
            job = lock_job(session, self.job_id)
            if not (
                allocation := session.scalar(
                    select(Allocation).where(*self._allocation, Allocation.claim == self._token)
                )
            ):
                raise SupersededError
            yield AttemptWriter(session, job, session.get_one(Attempt, (self.job_id, self.attempt)), allocation)


def lock_job(session: Session, job_id: str) -> Job:
    try:
        return lifecycle.find_job(session, job_id, lock=True)
    except NotFoundError:
        raise SupersededError from None


def pin_image(session: Session, job: Job, digest: str) -> str:
    if not job.image_digest:
        if job.sweep:
            one_at_a_time(session, f"image of {job.sweep}")
        job.image_digest = image_digest(session, job) or digest
        lifecycle.add_event(session, job, "image", f"Its image is pinned to {job.image_digest}.")
    return job.image_digest


def image_digest(session: Session, job: Job) -> str | None:
    """A sweep's trials are compared with each other, so a tag means one image to all of them."""
    if job.image_digest or not (job.sweep and "image" in job.spec):
        return job.image_digest
    alike = (Job.sweep == job.sweep, Job.image_digest.is_not(None), Job.spec["image"].as_string() == job.spec["image"])
    return session.scalar(select(Job.image_digest).where(*alike).limit(1))


def neighbours(session: Session, worker: Worker) -> list[str]:
    """At another site, the same private address is another machine's."""
    site = func.lower(func.coalesce(Worker.labels["site"].as_string(), ""))
    alike = site == func.lower(worker.labels.get("site", "")), Worker.lease_until > now(session), ~Worker.retired
    return list(filter(None, session.scalars(select(Worker.address).where(*alike).distinct())))
