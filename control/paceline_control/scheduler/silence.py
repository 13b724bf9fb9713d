"""A token worker renews its lease through an API. Its silence is not held against it while none can hear it."""

from sqlalchemy import ColumnElement, bindparam, case, func, select, update
from sqlalchemy.orm import Session

from paceline.plane.wire import MAX_HOLD_SECONDS
from paceline_control.scheduler.fleet import Fleet
from paceline_control.store import pools
from paceline_control.store.database import now
from paceline_control.store.models import Allocation, Job, Worker

CUT_OFF_SECONDS = 180.0
"""For so long, a silence of all token workers at once is taken for the network's fault."""
RECONNECT_SECONDS = 6.0
"""Once the first of them is heard again, the others have so long."""
QUIET_SECONDS = MAX_HOLD_SECONDS + 1

HAS_TOKEN = Worker.token.is_not(None)


def _is_alive(time: ColumnElement[float] | float) -> ColumnElement[bool]:
    return ~Worker.retired & (Worker.lease_until > time)


_IS_ALIVE = _is_alive(bindparam("time"))
_HEARING = select(
    func.count().filter(_IS_ALIVE), func.max(Worker.seen_at), func.min(Worker.lease_seconds).filter(_IS_ALIVE)
).where(HAS_TOKEN)


def extend_leases(session: Session, whose: ColumnElement[bool], until: ColumnElement[float] | float) -> None:
    """No lease gets longer than a renewal would make it."""
    held = select(Worker.id).where(~Worker.retired, whose).order_by(Worker.id).with_for_update(key_share=True)
    whole = Worker.lease_seconds + now(session)
    session.execute(
        update(Worker)
        .where(Worker.id.in_(held))
        .values(lease_until=case((whole > until, until), else_=whole))
        .execution_options(synchronize_session=False)
    )


def wait_out(session: Session) -> None:
    """Keep the token workers' leases if the API seems cut off from them all.

    One worker that is cut off looks just like one that has died. So its lease lapses if others can run all of its jobs.
    """
    time = now(session)
    count, heard_at, lease = session.execute(_HEARING, {"time": time}).one()
    if not (count and (quiet := min(QUIET_SECONDS, lease / 2)) < time - heard_at < CUT_OFF_SECONDS):
        return
    alive = _is_alive(time)
    if count == 1:
        others = Fleet(session, quiet)
        others.supplies = []  # a pool may be cut off too
        held = session.scalars(select(Job).join(Allocation).join(Worker).where(HAS_TOKEN, alive))
        if not any(map(others.hindrance, held)):
            return
    if pools.is_any_heard(session, heard_at + QUIET_SECONDS):  # so the API can be reached
        return
    soon = time + RECONNECT_SECONDS
    extend_leases(session, HAS_TOKEN & alive & (Worker.lease_until < soon), soon + 1)
