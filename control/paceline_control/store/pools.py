"""Pools, their pilots, and what each report tells a pool to do."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Literal, NamedTuple

from sqlalchemy import delete, exists, select, update
from sqlalchemy.orm import Session

from paceline.errors import ConflictError
from paceline.plane.interface import WorkerInfo
from paceline.plane.pools import SILENT_SECONDS, Pilot, PoolInfo, PoolOrders, PoolReport
from paceline_control.store.database import Database, now
from paceline_control.store.models import Allocation, Drain, Pool, Round, Worker

_LOCKED_ROUND, _POOLS = select(Round).with_for_update(), select(Pool)
SURPLUS_SECONDS = 3.0
"""A pending pilot is cancelled once it has not been wanted for so long. It would lose its place in Slurm's queue."""
EXIT_SECONDS = 3.0
"""A pilot whose worker has left gets so long to end by itself."""
JOIN_SECONDS = 1800.0
"""A pilot that has run for so long with no worker is stopped."""
KEEP_SECONDS = 300.0
"""For so long after it was last heard, a worker whose pilot has ended keeps its row."""
RECONNECT_SECONDS = 15.0
FORGET_SECONDS = 7 * 86_400
"""A pool that has been silent for so long is gone."""


class PilotStatus(NamedTuple):
    id: str
    state: Literal["pending", "starting", "joined", "leaving"]
    detail: str
    since: float
    worker: str | None
    is_spent: bool
    """It has no worker and will get none."""


class PoolStatus(NamedTuple):
    pool: Pool
    info: PoolInfo
    silent: bool
    pilots: list[PilotStatus]

    @property
    def coming(self) -> list[PilotStatus]:
        return [pilot for pilot in self.pilots if pilot.state in ("pending", "starting")]


class Pools:
    def __init__(self, database: Database) -> None:
        self._database = database

    def report(self, report: PoolReport, token: str) -> PoolOrders:
        with self._database.write() as session:
            lock_placement(session)
            time, pool = now(session), _enrol(session, report.pool, token)
            pool.seen_at, pool.fault = time, report.fault
            pool.failing_since = (pool.failing_since or time) if report.fault else None
            if report.pilots is not None:
                _note_pilots(session, pool, report.pilots)
            workers = session.scalars(select(Worker).where(Worker.pool == pool.name, Worker.token == token)).all()
            orders = PoolOrders(joined=sorted({worker.pilot for worker in workers if worker.pilot}))
            if report.pilots is None:
                return orders
            status = _status(pool, workers, time)
            missing = pool.wanted - len(status.coming)
            orders.start = max(0, min(missing, report.pool.max_workers - len(status.pilots)))
            orders.stop = [pilot.id for pilot in status.pilots if pilot.is_spent]
            pool.surplus_since = (pool.surplus_since or time) if missing < 0 else None
            if pool.surplus_since and time - pool.surplus_since >= SURPLUS_SECONDS:
                pending = sorted(
                    (each for each in status.coming if each.state == "pending"), key=lambda each: each.since
                )
                orders.stop += [pilot.id for pilot in pending[missing:]]
            return orders

    def listed(self) -> list[PoolStatus]:
        with self._database.read() as session:
            return statuses(session)

    def let_go_if_idle(self, worker_id: str) -> bool:
        """No round runs meanwhile, and none that follows gives the worker a job."""
        with self._database.write() as session:
            is_awaited = worker_id in lock_placement(session).awaited
            if is_awaited or session.scalar(
                select(Allocation.job_id).where(Allocation.worker_id == worker_id).limit(1)
            ):
                return False
            session.execute(update(Worker).where(Worker.id == worker_id).values(draining=True))
            return True


def lock_placement(session: Session) -> Round:
    """Take this before any other lock."""
    return session.scalars(_LOCKED_ROUND).one()


def welcome(session: Session, info: WorkerInfo, token: str | None) -> None:
    """For a worker that is about to register. If a pool started it, one fewer is on its way, and it awaits a round."""
    if not info.pool:
        return
    last, pool = lock_placement(session), session.get(Pool, info.pool)
    if pool and pool.token == token and not session.get(Worker, info.id):
        pool.sample, pool.wanted = asdict(info), max(0, pool.wanted - 1)
        last.awaited = [*last.awaited, info.id]


def note_demand(session: Session, wanted: Mapping[str, int], awaited: Collection[str]) -> None:
    """From within a round."""
    lock_placement(session).awaited = sorted(awaited)
    for pool in session.scalars(_POOLS):
        pool.wanted = wanted.get(pool.name, 0)


def forgive_outage(session: Session, seconds: float) -> None:
    """No pool could report while no API ran, so each gets a while longer."""
    held = now(session) - SILENT_SECONDS + RECONNECT_SECONDS
    heard = Pool.seen_at.between(now(session) - seconds - SILENT_SECONDS, held)
    session.execute(update(Pool).where(heard).values(seen_at=held))


def is_any_heard(session: Session, since: float) -> bool:
    """Whether a pool has reported lately, and since then. A time that `forgive_outage` set does not count."""
    lately = max(since, now(session) - SILENT_SECONDS + RECONNECT_SECONDS)
    return bool(session.scalar(select(exists().where(Pool.seen_at > lately))))


def statuses(session: Session) -> list[PoolStatus]:
    time = now(session)
    pools = session.scalars(select(Pool).where(Pool.seen_at > time - FORGET_SECONDS).order_by(Pool.name)).all()
    workers = defaultdict(list)
    for worker in session.scalars(select(Worker).where(Worker.pilot.is_not(None))) if pools else ():
        workers[worker.pool, worker.token].append(worker)
    return [_status(pool, workers[pool.name, pool.token], time) for pool in pools]


def _status(pool: Pool, workers: Sequence[Worker], time: float) -> PoolStatus:
    latest = {worker.pilot: worker for worker in sorted(workers, key=lambda worker: worker.seen_at)}
    pilots = []
    for pilot in pool.pilots:
        state: Literal["pending", "starting", "joined", "leaving"] = "pending"
        if worker := latest.get(pilot["id"]):
            # One that was only cut off may be back within another lease.
            ends_at = worker.seen_at + EXIT_SECONDS if worker.retired else worker.lease_until + worker.lease_seconds
            is_there = not (worker.retired or worker.draining) and worker.lease_until > time
            state, is_spent = "joined" if is_there else "leaving", time > ends_at
        elif is_spent := pilot["state"] == "running" and time - pilot["since"] > JOIN_SECONDS:
            state = "leaving"
        elif pilot["state"] == "running":
            state = "starting"
        if pilot["state"] == "stopping":
            state, is_spent = "leaving", False
        pilots.append(
            PilotStatus(pilot["id"], state, pilot["detail"], pilot["since"], worker.name if worker else None, is_spent)
        )
    return PoolStatus(pool, PoolInfo(**pool.info), time - pool.seen_at > SILENT_SECONDS, pilots)


def _enrol(session: Session, info: PoolInfo, token: str) -> Pool:
    time, described = now(session), info.model_dump()
    if not (pool := session.get(Pool, info.name)):
        session.execute(delete(Pool).where(Pool.seen_at < time - FORGET_SECONDS))
        session.add(pool := Pool(name=info.name, token=token, info=described, seen_at=time))
        session.flush()
    is_heard = time - pool.seen_at <= SILENT_SECONDS
    if is_heard and pool.token != token:
        raise ConflictError(f'a pool with another token is called "{info.name}"; choose another --name')
    if is_heard and info.id in pool.replaced:
        raise ConflictError(f'another process has taken over the pool "{info.name}"')
    if info.id != pool.info["id"]:
        pool.replaced = [*pool.replaced[-9:], pool.info["id"]]
    alike = {"id": info.id, "max_workers": info.max_workers}
    if pool.token != token or pool.info | alike != described:
        pool.sample, pool.wanted = None, 0
    pool.token, pool.info = token, described
    return pool


def _note_pilots(session: Session, pool: Pool, pilots: Sequence[Pilot]) -> None:
    time, before = now(session), {pilot["id"]: pilot for pilot in pool.pilots}
    changed = {pilot.id for pilot in pilots if pilot.state != before.get(pilot.id, {}).get("state")}
    pool.pilots = [
        pilot.model_dump() | {"since": time if pilot.id in changed else before[pilot.id]["since"]} for pilot in pilots
    ]
    ours = (Worker.pool == pool.name) & (Worker.token == pool.token)
    if requeued := [pilot.id for pilot in pilots if pilot.state == "pending" and pilot.id in changed & before.keys()]:
        session.execute(update(Worker).where(ours, Worker.pilot.in_(requeued)).values(pilot=None))
    ended = Worker.pilot.is_(None) | Worker.pilot.not_in([pilot.id for pilot in pilots])
    unheard = (Worker.seen_at < time - KEEP_SECONDS) & (Worker.retired | (Worker.lease_until < time))
    gone = delete(Worker).where(ours, ended, unheard, Worker.id.not_in(select(Allocation.worker_id)))
    if identities := session.scalars(gone.returning(Worker.identity)).all():
        session.execute(delete(Drain).where(Drain.identity.in_(identities)))
