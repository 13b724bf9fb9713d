"""Workers, their leases, and what each heartbeat tells them."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import bindparam, delete, literal, null, select, tuple_, union_all, update
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, NotFoundError, PacelineError, unknown
from paceline.plane.interface import PREFETCH, Order, Ticket, WorkerInfo
from paceline.states import Directive, Outcome, Stop
from paceline_control.store import pools
from paceline_control.store.accounts.projects import seen_by
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.database import Database, now, one_at_a_time, upsert
from paceline_control.store.models import Allocation, Attempt, Drain, Job, Json, Prefetch, Worker, WorkerToken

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


class Heartbeat(NamedTuple):
    worker: WorkerInfo
    token: str
    draining: bool


_ATTEMPTS = (
    select(Allocation.job_id, Allocation.attempt, Allocation.claim, Allocation.placed_at, Job.stop, Attempt.outcome)
    .join(Job, Job.id == Allocation.job_id)
    .join(Attempt, (Attempt.job_id == Allocation.job_id) & (Attempt.number == Allocation.attempt))
)
# In the same columns. No broker brings a prefetch, so each is overdue from the start.
_PREFETCHES = select(Prefetch.job_id, literal(PREFETCH), Prefetch.claim, literal(0.0), null(), null()).where(
    ~Prefetch.is_over
)
_OF_ONE = _ATTEMPTS.where(Allocation.worker_id == bindparam("worker")).union_all(
    _PREFETCHES.where(Prefetch.worker_id == bindparam("worker"))
)
_VISITS = select(Allocation.job_id, Allocation.attempt, Allocation.visits).where(
    Allocation.worker_id == bindparam("worker"), Allocation.claim.is_not(None)
)
_IS_ASKED_FOR = Worker.id.in_(bindparam("workers", expanding=True)) & ~Worker.retired
_OF_MANY = union_all(
    *(
        rows.add_columns(Worker.id, Worker.draining, visits).join(Worker, Worker.id == worker_id).where(_IS_ASKED_FOR)
        for rows, worker_id, visits in [
            (_ATTEMPTS, Allocation.worker_id, Allocation.visits),
            (_PREFETCHES, Prefetch.worker_id, literal(0)),
        ]
    )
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

    def register(self, info: WorkerInfo, token: str | None = None) -> None:
        """Join the cluster. An earlier worker of the same name is retired, so its jobs move at once."""
        with self._database.write() as session:
            pools.welcome(session, info, token)
            _enrol(session, info, token)
            earlier = update(Worker).where(Worker.name == info.name, Worker.id != info.id, ~Worker.retired)
            session.execute(earlier.values(retired=True))
            long_gone = Worker.lease_until < now(session) - FORGET_SECONDS
            session.execute(delete(Worker).where(long_gone, Worker.id.not_in(select(Allocation.worker_id))))

    def renew(self, info: WorkerInfo, *, draining: bool) -> dict[tuple[str, int], Directive]:
        """Extend the lease. The reply has a directive for each of the worker's allocations and prefetches."""
        with self._database.one_by_one() as connection:
            renewed = connection.execute(self._renewal, {"worker": info.id, "leaving": draining}).first()
            allocations = connection.execute(_OF_ONE, {"worker": info.id}).all()
        if not renewed:
            self._come_back(info, draining)
            return {}
        time, draining = renewed
        return {
            (job_id, attempt): _directive(stop, outcome, draining) if claim else _offer(time - placed_at)
            for job_id, attempt, claim, placed_at, stop, outcome in allocations
        }

    def renew_all(self, heartbeats: Sequence[Heartbeat]) -> list[PacelineError | None]:
        """Extend token workers' leases in one statement. Returns why each was refused, if it was."""
        if not heartbeats:
            return []
        pairs = [(each.worker.id, each.token) for each in heartbeats]
        own = select(Worker.id).where(tuple_(Worker.id, Worker.token).in_(pairs), ~Worker.retired)
        leaving = [pair for pair, each in zip(pairs, heartbeats, strict=True) if each.draining]
        clock = self._database.clock
        renewal = (
            update(Worker)
            .where(Worker.id.in_(own.order_by(Worker.id).with_for_update(key_share=True)))
            .values(seen_at=clock, lease_until=clock + Worker.lease_seconds)
            .values(
                draining=Worker.draining | tuple_(Worker.id, Worker.token).in_(leaving) if leaving else Worker.draining
            )
        )
        with self._database.one_by_one() as connection:
            renewed = set(map(tuple, connection.execute(renewal.returning(Worker.id, Worker.token))))
        refusals: list[PacelineError | None] = [None] * len(pairs)
        for place, each in ((place, each) for place, each in enumerate(heartbeats) if pairs[place] not in renewed):
            try:
                self._come_back(each.worker, each.draining, each.token)
            except (ConflictError, NotFoundError) as error:
                refusals[place] = error
        return refusals

    def orders(self, worker_ids: Collection[str]) -> dict[str, list[Order]]:
        """For token workers. No broker brings them their attempts, so each is offered at once."""
        with self._database.read() as session:
            rows = sorted(session.connection().execute(_OF_MANY, {"workers": list(worker_ids)}), key=itemgetter(0, 1))
        found = defaultdict(list)
        for job_id, attempt, claim, _, stop, outcome, worker_id, draining, visits in rows:
            directive = _directive(stop, outcome, draining) if claim else Directive.CLAIM
            found[worker_id].append(Order(job_id, attempt, directive, visits if claim else 0))
        return found

    def visits(self, worker_id: str) -> dict[tuple[str, int], int]:
        """Of each attempt that a worker has claimed, as for its `Order`."""
        with self._database.read() as session:
            rows = session.connection().execute(_VISITS, {"worker": worker_id})
            return {(job_id, attempt): count for job_id, attempt, count in rows}

    def check_joined_with(self, token: str, worker_id: str) -> None:
        with self._database.read() as session:
            if session.scalar(select(Worker.token).where(Worker.id == worker_id)) != token:
                raise _no_such(worker_id)

    def was_placed(self, ticket: Ticket) -> bool:
        """Whether that attempt is or was on that worker."""
        with self._database.read() as session:
            attempt, worker = (
                session.get(Attempt, (ticket.job_id, ticket.attempt)),
                session.get(Worker, ticket.worker_id),
            )
            return bool(attempt and worker and worker.name in attempt.workers)

    def _come_back(self, info: WorkerInfo, draining: bool, token: str | None = None) -> None:
        """For a worker that has been retired, or was away so long that its row is gone."""
        with self._database.write() as session:
            worker = _enrol(session, info, token)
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

    def set_room(self, worker_id: str, disk_bytes: int) -> None:
        with self._database.write() as session:
            session.execute(update(Worker).where(Worker.id == worker_id).values(disk_bytes=disk_bytes))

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


def _no_such(worker_id: str) -> NotFoundError:
    return NotFoundError(f'this token has no worker "{worker_id}"')


def _enrol(session: Session, info: WorkerInfo, token: str | None) -> Worker:
    one_at_a_time(session, f"worker {info.name}")
    if token:
        # The lock holds a revocation up until it can see this worker.
        if not session.scalar(select(WorkerToken.name).where(WorkerToken.name == token).with_for_update(read=True)):
            raise ConflictError("the worker token was revoked")
        if (known := session.get(Worker, info.id)) and known.token != token:
            raise _no_such(info.id)
        if known:  # it may not become another machine under its allocations
            return known
        namesakes = select(Worker.token).where(Worker.name == info.name, ~Worker.retired)
        if set(session.scalars(namesakes)) - {token}:
            raise ConflictError(f'a worker without this token is called "{info.name}"; choose another --name')
    lease = {"seen_at": now(session), "lease_until": now(session) + info.lease_seconds}
    drained = session.get(Drain, info.identity or info.name) is not None
    return session.merge(Worker(**asdict(info), **lease, token=token, draining=drained))


def _offer(unclaimed_seconds: float) -> Directive:
    return Directive.CLAIM if unclaimed_seconds > OVERDUE_SECONDS else Directive.RUN


def _directive(stop: Stop | None, outcome: Outcome | None, draining: bool) -> Directive:
    if stop is Stop.CANCEL:
        return Directive.DROP
    if outcome not in (None, Outcome.STOPPED, Outcome.FINISHED):
        return Directive.ABORT
    return Directive.STOP if stop or draining or outcome is Outcome.STOPPED else Directive.RUN
