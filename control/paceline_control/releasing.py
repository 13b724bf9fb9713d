"""Lets jobs and sweeps go on when their parents end. Each is one transaction, so any API can take the next."""

import logging
from collections.abc import Callable
from functools import partial

from sqlalchemy.orm import Session

from paceline.errors import NotFoundError, OutageError, PacelineError
from paceline.names import is_sweep_id
from paceline.states import State
from paceline_control.store.database import Database
from paceline_control.store.prepared import Transactions
from paceline_control.store.queue import lifecycle, waiting
from paceline_control.store.queue.jobs import Jobs
from paceline_control.store.queue.sweeps import Sweeps, fail_waiting, find_sweep

log = logging.getLogger(__name__)


def release_due(database: Database, jobs: Jobs, sweeps: Sweeps, tell: Callable[[], None]) -> bool:
    """Give each ended parent's children a turn, calling `tell` after each. Says whether there were any."""
    with database.read() as session:
        due = list(waiting.due(session))
    outage = None
    for child_id in due:
        try:
            Transactions(database).write(partial(_release, sweeps if is_sweep_id(child_id) else jobs, child_id))
        except NotFoundError:  # it has just been cancelled and deleted
            pass
        except OutageError as error:  # if it is the object store's, most of the others can do without
            outage = error
        except Exception as error:  # one child must not hold up the others
            log.exception("Could not release %s", child_id)
            kind = "data" if isinstance(error, PacelineError) else "internal"
            with database.write() as session:
                _fail(session, child_id, kind, f"{type(error).__name__}: {error}")
        tell()
    if outage:
        raise outage
    return bool(due)


def _release(store: Jobs | Sweeps, child_id: str, session: Session) -> None:
    store.release(session, child_id)


def _fail(session: Session, child_id: str, kind: str, message: str) -> None:
    if is_sweep_id(child_id):
        if (sweep := find_sweep(session, child_id, lock=True)).waits and sweep.state is State.QUEUED:
            fail_waiting(session, sweep, kind, message)
    elif (job := lifecycle.find_job(session, child_id, lock=True)).waits and job.state is State.QUEUED:
        lifecycle.fail(session, job, kind, message)
