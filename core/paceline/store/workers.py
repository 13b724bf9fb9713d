"""Workers, their leases, and what each heartbeat tells them."""

from collections import defaultdict
from dataclasses import asdict, dataclass

from sqlalchemy import bindparam, delete, select, update

from paceline.errors import ConflictError, NotFoundError
from paceline.spec.fields import unknown
from paceline.store.database import Database, now
from paceline.store.models import Allocation, Attempt, Job, Worker
from paceline.store.states import Directive, Outcome, Stop

OVERDUE_SECONDS = 2.0
"""A worker takes an attempt from its heartbeat's reply if the broker has not delivered it by now."""
FORGET_SECONDS = 86_400


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker brings to the cluster."""

    id: str
    name: str
    accelerator: str
    devices: int
    platform: str
    threads: int
    lease_seconds: float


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
            session.merge(_fresh(info, now(session)))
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
            worker = session.merge(_fresh(info, now(session)))
            if worker.retired:
                raise ConflictError(f'another worker has registered as "{info.name}"')
            worker.draining = draining

    def set_draining(self, reference: str, draining: bool) -> tuple[Worker, list[Allocation]]:
        """A draining worker hands its jobs back, and is given none. `reference` is its name or its id."""
        alive = self.alive()
        for worker, allocations in alive:
            if reference in (worker.name, worker.id):
                with self._database.write() as session:
                    session.execute(update(Worker).where(Worker.id == worker.id).values(draining=draining))
                worker.draining = draining
                return worker, allocations
        raise NotFoundError(unknown("worker", reference, [worker.name for worker, _ in alive]))

    def set_faulty(self, worker_id: str, reasons: dict[int, str]) -> None:
        """These devices, and no others of the worker, are out of service."""
        with self._database.write() as session:
            session.execute(update(Worker).where(Worker.id == worker_id).values(faulty_devices=reasons))

    def retire(self, worker_id: str) -> None:
        with self._database.write() as session:
            session.execute(update(Worker).where(Worker.id == worker_id).values(retired=True))

    def alive(self) -> list[tuple[Worker, list[Allocation]]]:
        with self._database.read() as session:
            allocations = defaultdict(list)
            for allocation in session.scalars(select(Allocation).order_by(Allocation.placed_at)):
                allocations[allocation.worker_id].append(allocation)
            alive = select(Worker).where(~Worker.retired, Worker.lease_until > now(session))
            return [(worker, allocations[worker.id]) for worker in session.scalars(alive.order_by(Worker.name))]


def _fresh(info: WorkerInfo, time: float) -> Worker:
    return Worker(**asdict(info), seen_at=time, lease_until=time + info.lease_seconds)


def _offer(unclaimed_seconds: float) -> Directive:
    return Directive.CLAIM if unclaimed_seconds > OVERDUE_SECONDS else Directive.RUN


def _directive(stop: Stop | None, outcome: Outcome | None, draining: bool) -> Directive:
    if stop is Stop.CANCEL:
        return Directive.DROP
    if outcome not in (None, Outcome.STOPPED, Outcome.FINISHED):
        return Directive.ABORT
    return Directive.STOP if stop or draining or outcome is Outcome.STOPPED else Directive.RUN
