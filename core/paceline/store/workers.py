"""Workers, their leases, and what each heartbeat tells them."""

from collections import defaultdict
from dataclasses import asdict, dataclass

from sqlalchemy import bindparam, delete, select, update

from paceline.errors import ConflictError, NotFoundError
from paceline.spec.fields import unknown
from paceline.store.database import Database, now
from paceline.store.models import Attempt, Job, Share, Worker
from paceline.store.states import Order, Outcome, Stop

OVERDUE_SECONDS = 2.0
"""A worker takes an attempt from its heartbeat's reply if the broker has not delivered it by now."""
FORGET_SECONDS = 86_400


@dataclass(frozen=True)
class Offer:
    """What a worker brings to the cluster."""

    id: str
    name: str
    accelerator: str
    devices: int
    platform: str
    threads: int
    lease_seconds: float


_SHARES = (
    select(Share.job_id, Share.attempt, Share.claim, Share.placed_at, Job.stop, Attempt.outcome)
    .join(Job, Job.id == Share.job_id)
    .join(Attempt, (Attempt.job_id == Share.job_id) & (Attempt.number == Share.attempt))
    .where(Share.worker_id == bindparam("worker"))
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

    def register(self, offer: Offer) -> None:
        """Join the cluster. An earlier worker of the same name is retired, so its jobs move at once."""
        with self._database.write() as session:
            earlier = update(Worker).where(Worker.name == offer.name, Worker.id != offer.id)
            session.execute(earlier.values(retired=True))
            session.merge(_fresh(offer, now(session)))
            long_gone = Worker.lease_until < now(session) - FORGET_SECONDS
            session.execute(delete(Worker).where(long_gone, Worker.id.not_in(select(Share.worker_id))))

    def renew(self, offer: Offer, *, draining: bool) -> dict[tuple[str, int], Order]:
        """Extend the lease. The reply has an order for each attempt in which the worker has a share."""
        with self._database.one_by_one() as connection:
            renewed = connection.execute(self._renewal, {"worker": offer.id, "leaving": draining}).first()
            shares = connection.execute(_SHARES, {"worker": offer.id}).all()
        if not renewed:
            self._come_back(offer, draining)
            return {}
        time, draining = renewed
        return {
            (job_id, attempt): _order(stop, outcome, draining) if claim else _offer(time - placed_at)
            for job_id, attempt, claim, placed_at, stop, outcome in shares
        }

    def _come_back(self, offer: Offer, draining: bool) -> None:
        """For a worker that has been retired, or was away so long that its row is gone."""
        with self._database.write() as session:
            worker = session.merge(_fresh(offer, now(session)))
            if worker.retired:
                raise ConflictError(f'another worker has registered as "{offer.name}"')
            worker.draining = draining

    def set_draining(self, reference: str, draining: bool) -> tuple[Worker, list[Share]]:
        """A draining worker hands its jobs back, and is given none. `reference` is its name or its id."""
        alive = self.alive()
        for worker, shares in alive:
            if reference in (worker.name, worker.id):
                with self._database.write() as session:
                    session.execute(update(Worker).where(Worker.id == worker.id).values(draining=draining))
                worker.draining = draining
                return worker, shares
        raise NotFoundError(unknown("worker", reference, [worker.name for worker, _ in alive]))

    def set_faulty(self, worker_id: str, reasons: dict[int, str]) -> None:
        """These devices, and no others of the worker, are out of service."""
        with self._database.write() as session:
            session.execute(update(Worker).where(Worker.id == worker_id).values(faulty_devices=reasons))

    def retire(self, worker_id: str) -> None:
        with self._database.write() as session:
            session.execute(update(Worker).where(Worker.id == worker_id).values(retired=True))

    def alive(self) -> list[tuple[Worker, list[Share]]]:
        with self._database.read() as session:
            shares = defaultdict(list)
            for share in session.scalars(select(Share).order_by(Share.placed_at)):
                shares[share.worker_id].append(share)
            alive = select(Worker).where(~Worker.retired, Worker.lease_until > now(session))
            return [(worker, shares[worker.id]) for worker in session.scalars(alive.order_by(Worker.name))]


def _fresh(offer: Offer, time: float) -> Worker:
    return Worker(**asdict(offer), seen_at=time, lease_until=time + offer.lease_seconds)


def _offer(unclaimed_seconds: float) -> Order:
    return Order.CLAIM if unclaimed_seconds > OVERDUE_SECONDS else Order.RUN


def _order(stop: Stop | None, outcome: Outcome | None, draining: bool) -> Order:
    if stop is Stop.CANCEL:
        return Order.DROP
    if outcome not in (None, Outcome.STOPPED, Outcome.FINISHED):
        return Order.ABORT
    return Order.STOP if stop or draining or outcome is Outcome.STOPPED else Order.RUN
