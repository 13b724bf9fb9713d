"""One round of placement: end what has lapsed, plan, and write the plan down."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import fields
from typing import NamedTuple

from sqlalchemy import func, select, update
from sqlalchemy.orm import Session

from paceline.scheduler.plan import Gang, Machine, Owner, Running, plan
from paceline.scheduler.turns import Waiting
from paceline.store import checkpoints, quotas, tallies
from paceline.store.database import Database, now
from paceline.store.lifecycle import add_event, ask_to_stop, end_share, find_job, move
from paceline.store.models import Attempt, Job, Round, Share, User, Worker
from paceline.store.states import Outcome, State, Stop
from paceline.store.users import may_see

CLAIM_SECONDS = 5.0
"""An attempt that a worker has not claimed by now is placed again. A worker this silent is offered none."""
GAP_SECONDS = 1.0
"""Of the time between two rounds, no more than this counts against a lease."""
MAX_REASONS = 200
"""Reasons written in one round, which keeps a round short when a long queue's reasons all change."""

BACKING_OFF = "waiting a moment before the next attempt"


class Delivery(NamedTuple):
    worker_id: str
    job_id: str
    attempt: int


def place(database: Database) -> list[Delivery]:
    """Run one round, and return the messages to send. Any number of processes may call this at once."""
    with database.write() as session:
        last = session.scalars(select(Round).with_for_update()).one()
        _forgive_outage(session, now(session) - last.ran_at)
        last.ran_at = now(session)
        _end_lapsed_shares(session)
        return _place_queued_jobs(session)


def _forgive_outage(session: Session, gap: float) -> None:
    """While no round ran, the database may have been down, and then no worker could renew its lease."""
    if gap <= GAP_SECONDS:
        return
    time = now(session)
    held = ~Worker.retired & (Worker.lease_until > time - gap)
    for worker in session.scalars(select(Worker).where(held).order_by(Worker.id).with_for_update(key_share=True)):
        worker.lease_until = min(worker.lease_until + gap - GAP_SECONDS, time + worker.lease_seconds)


def _end_lapsed_shares(session: Session) -> None:
    time = now(session)
    gone = Worker.retired | (Worker.lease_until <= time)
    unclaimed = Share.claim.is_(None) & (Share.placed_at <= time - CLAIM_SECONDS)
    lapsed = select(Share.job_id, Worker).join(Worker).where(gone | unclaimed)
    for job_id, worker in session.execute(lapsed).all():
        job = find_job(session, job_id, lock=True)
        # Asked again under the job's lock: the worker may have claimed or ended its share meanwhile.
        still = select(Share.claim).join(Worker).where(gone | unclaimed, Share.job_id == job_id)
        if not (share := session.execute(still.where(Worker.id == worker.id)).first()):
            continue
        if share.claim is None:
            end_share(session, job, worker.id, Outcome.UNCLAIMED, f'the worker "{worker.name}" did not take it up')
        else:
            fate = "was restarted" if worker.retired else "stopped answering"
            end_share(session, job, worker.id, Outcome.VANISHED, f'the worker "{worker.name}" {fate}')


def _place_queued_jobs(session: Session) -> list[Delivery]:
    time = now(session)
    columns = [getattr(Job, each.name) for each in fields(Waiting)]
    queued = session.execute(select(Job.reason, *columns).where(Job.state == State.QUEUED)).all()
    if not queued:
        return []
    answering = ~Worker.retired & (Worker.lease_until > time) & (Worker.seen_at > time - CLAIM_SECONDS)
    alive = session.scalars(select(Worker).where(answering).order_by(Worker.name)).all()
    workers = {worker.id: worker for worker in alive if not worker.draining}
    waiting = {row.id: Waiting(*row[1:]) for row in queued if row.queued_at <= time}
    owners = _owners(session, {job.owner for job in waiting.values()})
    drained = sum(worker.devices for worker in alive if worker.draining)
    decided = plan(*_survey(session, workers), list(waiting.values()), owners, drained)

    for victim, heir in decided.preempted_for.items():
        if (job := _lock_if(session, victim, State.RUNNING)) is not None:
            named = heir if may_see(job.owner, waiting[heir].owner) else "another user's job"
            ask_to_stop(session, job, Stop.PREEMPT, f"Making room for {named}, which is ahead of it in the queue.")
            tallies.count(session, "preemptions")
    for job_id, turn in decided.turns.items():
        if turn != waiting[job_id].turn and (job := _lock_if(session, job_id, State.QUEUED)):
            job.turn = turn
    for name, turn in decided.served.items():
        session.execute(update(User).where(User.name == name).values(turn=turn))
    deliveries = []
    for job_id, gang in decided.gangs.items():
        job = _lock_if(session, job_id, State.QUEUED)
        if job and job.devices == sum(map(len, gang.values())):  # a pause and a resume may have changed it
            deliveries += _start_attempt(session, job, gang, [workers[name] for name in gang])
    reasons = {row.id: decided.reasons.get(row.id, BACKING_OFF) for row in queued if row.id not in decided.gangs}
    changed = [row.id for row in queued if reasons.get(row.id, row.reason) != row.reason]
    for job_id in changed[:MAX_REASONS]:
        if job := _lock_if(session, job_id, State.QUEUED):
            job.reason = reasons[job_id]
            add_event(session, job, "waiting", f"{job.reason[0].upper()}{job.reason[1:]}.")
    return deliveries


def _lock_if(session: Session, job_id: str, state: State) -> Job | None:
    query = select(Job).where(Job.id == job_id, Job.state == state).with_for_update(key_share=True)
    return session.scalar(query.execution_options(populate_existing=True))


def _owners(session: Session, names: set[str]) -> dict[str, Owner]:
    """These users, and whoever had the latest turn, from which the next is counted."""
    latest = select(func.max(User.turn)).scalar_subquery()
    owners = {}
    for user in session.scalars(select(User).where(User.name.in_(names) | ((User.turn == latest) & (User.turn > 0)))):
        fault = f"the user {user.name} is disabled" if user.disabled else quotas.out_of_room(session, user)
        owners[user.name] = Owner(user.turn, user.limits.get("devices"), fault and f"waiting, as {fault}")
    return owners


def _survey(session: Session, workers: dict[str, Worker]) -> tuple[list[Machine], list[Running]]:
    """The usable workers' free devices, and the jobs that hold devices."""
    held: dict[str, set[int]] = defaultdict(set)
    running: dict[tuple[str, str], Running] = {}
    about = (Job.id, Job.priority, Job.submitted_at, Job.state, Job.owner, Job.turn)
    for row in session.execute(select(Share.worker_id, Share.devices, Share.placed_at, *about).join(Job)):
        held[row.worker_id].update(row.devices)
        # Devices on a worker that is leaving belong to no pool, but they count toward their user's limit.
        pool = workers[row.worker_id].accelerator if row.worker_id in workers else ""
        count = len(row.devices) + (running[row.id, pool].devices if (row.id, pool) in running else 0)
        stopping = row.state is State.STOPPING
        running[row.id, pool] = Running(
            row.id, row.priority, row.submitted_at, row.placed_at, count, pool, stopping, row.owner, row.turn or 0
        )
    machines = [
        Machine(w.id, w.accelerator, w.platform, w.devices, tuple(sorted(set(range(w.devices)) - held[w.id])))
        for w in workers.values()
    ]
    return machines, list(running.values())


def _start_attempt(session: Session, job: Job, gang: Gang, workers: Sequence[Worker]) -> list[Delivery]:
    time = now(session)
    tallies.observe(session, "queue_wait", time - job.queued_at)
    job.attempt += 1
    job.workers, job.ranks = [worker.name for worker in workers], job.devices
    session.add(Attempt(job_id=job.id, number=job.attempt, workers=job.workers, ranks=job.ranks, placed_at=time))
    first_rank = 0
    for worker in workers:
        devices = list(gang[worker.id])
        share = Share(job_id=job.id, worker_id=worker.id, owner=job.owner, attempt=job.attempt, first_rank=first_rank)
        share.devices, share.placed_at = devices, time
        session.add(share)
        first_rank += len(devices)
    where = ", ".join(f'"{w.name}" ({len(gang[w.id])} of its {w.devices} {w.accelerator} devices)' for w in workers)
    move(session, job, State.RUNNING, "placed", f"Attempt {job.attempt} is placed on {where}.")

    if not checkpoints.of_job(session, job.id):
        job.platform, job.threads = workers[0].platform, workers[0].threads
    if others := sorted({worker.platform for worker in workers} - {job.platform}):
        message = f"The job began on {job.platform}, and now uses {' and '.join(others)}: its bits may differ."
        add_event(session, job, "platform_changed", message)
    return [Delivery(worker.id, job.id, job.attempt) for worker in workers]
