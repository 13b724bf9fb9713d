"""Workers, their leases, and what each heartbeat tells them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from sqlalchemy import bindparam, delete, select, update
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, NotFoundError
from paceline.plane.interface import WorkerInfo
from paceline.spec.fields import unknown
from paceline.states import Directive, Outcome, Stop
from paceline_control.store.accounts.projects import seen_by
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.database import Database, now, upsert
from paceline_control.store.models import Allocation, Attempt, Drain, Job, Json, Worker

OVERDUE_SECONDS = 2.0
"""A worker takes an attempt from its heartbeat's reply if the broker has not delivered it by now."""
FORGET_SECONDS = 86_400


class WorkerStatus(NamedTuple):
    worker: Worker
    lost: bool
    allocations: Sequence[Allocation]
    """Those that it holds, or held when it was lost."""
    hidden: set[str]
    """The ids of those of their jobs that the caller may not see."""


_ALLOCATIONS = (
    select(Allocation.job_id, Allocation.attempt, Allocation.claim, Allocation.placed_at, Job.stop, Attempt.outcome)
    .join(Job, Job.id == Allocation.job_id)
    .join(Attempt, (Attempt.job_id == Allocation.job_id) & (Attempt.number == Allocation.attempt))
    .where(Allocation.worker_id == bindparam("worker"))
)


class Workers:
    def __init__(self, database: Database) -> None:
        self._database = database
        # Built once and run without the ORM, as heartbeats outnumber all other transactions.
        self._renewal = (
            update(Worker)
            .where(Worker.id == bindparam("worker"), ~Worker.retired)
            .values(
                seen_at=database.clock,
                lease_until=database.clock + Worker.lease_seconds,
                draining=Worker.draining | bindparam("leaving"),
            )
            .returning(Worker.seen_at, Worker.draining)
        )

    def register(self, info: WorkerInfo) -> None:
        """Join the cluster. An earlier worker of the same name is retired, so its jobs move at once."""
        with self._database.write() as session:
            earlier = update(Worker).where(Worker.name == info.name, Worker.id != info.id)
            session.execute(earlier.values(retired=True))
            _enrol(session, info)
            long_gone = Worker.lease_until < now(session) - FORGET_SECONDS
            session.execute(delete(Worker).where(long_gone, Worker.id.not_in(select(Allocation.worker_id))))

    def renew(self, info: WorkerInfo, *, draining: bool) -> dict[tuple[str, int], Directive]:
        """Extend the lease. The reply has a directive for each attempt in which the worker has an allocation."""
        with self._database.one_by_one() as connection:
            renewed = connection.execute(self._renewal, {"worker": info.id, "leaving": draining}).first()
            allocations = connection.execute(_ALLOCATIONS, {"worker": info.id}).all()
        if not renewed:
            self._come_back(info, draining)
            return {}
        time, draining = renewed
        return {
            (job_id, attempt): _directive(stop, outcome, draining) if claim else _offer(time - placed_at)
            for job_id, attempt, claim, placed_at, stop, outcome in allocations
        }

    def _come_back(self, info: WorkerInfo, draining: bool) -> None:
        """For a worker that has been retired, or was away so long that its row is gone."""
        with self._database.write() as session:
            worker = _enrol(session, info)
            if worker.retired:
                raise ConflictError(f'another worker has registered as "{info.name}"')
            worker.draining |= draining

    def set_draining(self, reference: str, draining: bool) -> WorkerStatus:
        """A draining worker hands its jobs back, and is given none, also after a restart.

        `reference` is its name or its id.
        """
        listed = self.listed(lost=True)
        if not (found := next((each for each in listed if reference in (each.worker.name, each.worker.id)), None)):
            raise NotFoundError(unknown("worker", reference, [each.worker.name for each in listed]))
        key = {"identity": found.worker.identity or found.worker.name}
        with self._database.write() as session:
            session.execute(update(Worker).where(Worker.id == found.worker.id).values(draining=draining))
            upsert(session, Drain, key, key) if draining else session.execute(delete(Drain).filter_by(**key))
        found.worker.draining = draining
        return found

    def set_faulty(self, worker_id: str, reasons: dict[int, str]) -> None:
        """These devices, and no others of the worker, are out of service."""
        with self._database.write() as session:
            session.execute(update(Worker).where(Worker.id == worker_id).values(faulty_devices=reasons))

    def retire(self, worker_id: str) -> None:
        with self._database.write() as session:
            session.execute(update(Worker).where(Worker.id == worker_id).values(retired=True))

    def listed(self, caller: str = ADMIN, lost: bool = False) -> list[WorkerStatus]:
        """Those that hold a lease and, with `lost`, those of the last day that neither left nor were replaced."""
        with self._database.read() as session:
            held = defaultdict(list)
            for allocation in session.scalars(select(Allocation).order_by(Allocation.placed_at)):
                held[allocation.worker_id].append(allocation)
            recent = Worker.lease_until > now(session) - (FORGET_SECONDS if lost else 0)
            workers = session.scalars(select(Worker).where(~Worker.retired, recent).order_by(Worker.name)).all()
            gone = {worker.id for worker in workers if worker.lease_until <= now(session)}
            for worker in (each for each in workers if each.id in gone):
                held[worker.id] += [Allocation(**each["allocation"]) for each in _of_last_lapse(worker)]
            hidden = {each.job_id for allocations in held.values() for each in allocations}
            hidden -= set(session.scalars(select(Job.id).where(Job.id.in_(hidden), seen_by(session, caller, Job))))
            return [WorkerStatus(worker, worker.id in gone, held[worker.id], hidden) for worker in workers]


def remember_loss(worker: Worker, allocation: Allocation) -> None:
    """Keep what a worker held when its lease lapsed."""
    held = {name: getattr(allocation, name) for name in ("job_id", "attempt", "devices")}
    worker.lost_allocations = [*_of_last_lapse(worker), {"seen_at": worker.seen_at, "allocation": held}]


def _of_last_lapse(worker: Worker) -> list[Json]:
    return [each for each in worker.lost_allocations if each["seen_at"] == worker.seen_at]


def _enrol(session: Session, info: WorkerInfo) -> Worker:
    lease = {"seen_at": now(session), "lease_until": now(session) + info.lease_seconds}
    drained = session.get(Drain, info.identity or info.name) is not None
    return session.merge(Worker(**asdict(info), **lease, draining=drained))


def _offer(unclaimed_seconds: float) -> Directive:
    return Directive.CLAIM if unclaimed_seconds > OVERDUE_SECONDS else Directive.RUN


def _directive(stop: Stop | None, outcome: Outcome | None, draining: bool) -> Directive:
    if stop is Stop.CANCEL:
        return Directive.DROP
    if outcome not in (None, Outcome.STOPPED, Outcome.FINISHED):
        return Directive.ABORT
    return Directive.STOP if stop or draining or outcome is Outcome.STOPPED else Directive.RUN
