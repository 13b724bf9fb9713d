"""One round of placement: end what has lapsed, plan, and write the plan down."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields
from itertools import islice
from typing import NamedTuple

from sqlalchemy import Boolean, ColumnElement, Double, bindparam, case, false, func, select, update
from sqlalchemy.orm import Session, defer

from paceline.states import Outcome, State, Stop
from paceline_control.scheduler import elastic, platforms, prefetching, silence
from paceline_control.scheduler.demand import demand
from paceline_control.scheduler.fair_share import QueuedJob
from paceline_control.scheduler.fleet import NEEDS, Fleet
from paceline_control.scheduler.plan import MAKING_ROOM, Account, Placement, plan
from paceline_control.scheduler.zones import Gang
from paceline_control.store import counters, pools
from paceline_control.store.accounts import quotas
from paceline_control.store.accounts.users import ADMIN
from paceline_control.store.database import Database, now
from paceline_control.store.models import Allocation, Attempt, Checkpoint, Job, User, Worker, WorkerToken
from paceline_control.store.queue.lifecycle import add_event, ask_each_to_stop, end_allocation, find_job, move
from paceline_control.store.workers import remember_loss

CLAIM_SECONDS = 5.0
"""An attempt that a worker has not claimed by now is placed again. A worker this silent is offered none."""
BUSY_CLAIM_SECONDS = 30.0
"""For a token worker that has been heard since. It has the offer, so its claim is in the API's own queue."""
GAP_SECONDS = 1.0
"""Of the time between two rounds, no more than this counts against a lease."""

# What one round may write. These keep it short, as it holds locks for which workers and users wait.
MAX_MOVES = 100
"""Jobs that start or are preempted."""
MAX_LAPSES = 25
MAX_REASONS = 200
MAX_UNCLAIMED = 100
"""While so many allocations await their claims, no more are made: they would queue behind those, and lapse."""

BACKING_OFF = "waiting a moment before the next attempt"

_DERIVED = {"priority": quotas.PRIORITY, "platform": platforms.OWN_PLATFORM}
_COLUMNS = [_DERIVED.get(each.name, getattr(Job, each.name)) for each in fields(QueuedJob) if each.name != "needs"]
_IS_READY = (Job.state == State.QUEUED) & (Job.waits == false())
_QUEUE = select(Job.reason, Job.ranks, *NEEDS, *_COLUMNS).where(_IS_READY)
# Building a statement takes longer than running it, and an idle API runs these four times a second.
_ANY_QUEUED = select(Job.id).where(_IS_READY).limit(1)
_UNCLAIMED = select(func.count()).where(Allocation.claim.is_(None))
_TIME, _IN_API = bindparam("time", type_=Double), bindparam("in_api", type_=Boolean)
_IS_GONE = Worker.retired | ((Worker.lease_until <= _TIME) & (_IN_API | ~silence.HAS_TOKEN))
_HAS_ITS_OFFER = silence.HAS_TOKEN & (Worker.seen_at > Allocation.placed_at)
_IS_OVERDUE = Allocation.placed_at <= _TIME - case((_HAS_ITS_OFFER, BUSY_CLAIM_SECONDS), else_=CLAIM_SECONDS)
_HAS_LAPSED = _IS_GONE | (Allocation.claim.is_(None) & _IS_OVERDUE)
_LAPSED = select(Allocation.job_id, Worker).join(Worker).where(_HAS_LAPSED).limit(MAX_LAPSES + 1)


class Delivery(NamedTuple):
    worker_id: str
    job_id: str
    attempt: int


def place(database: Database, again: Callable[[], None] = lambda: None, in_api: bool = True) -> list[Delivery]:
    """Run one round, and return the messages to send. Any number of processes may call this at once.

    A round that leaves work for the next calls `again`. Only an API's round judges the leases of token workers.
    """
    asked_at = None
    while True:
        with database.write() as session:
            asked_at = asked_at or session.scalars(select(database.clock)).one()
            last = pools.lock_placement(session)
            if asked_at < (last.served_at if in_api else last.ran_at) <= now(session):
                return []  # a round began while this one waited for the lock, and has seen all that this one would
            gap, last.ran_at = now(session) - last.ran_at, now(session)
            unserved = now(session) - last.served_at if in_api else 0.0
            last.served_at = now(session) if in_api else last.served_at
            if max(gap, unserved) <= GAP_SECONDS:
                # Nothing starts until every job that has lost its worker is back in its place in the queue.
                all_ended = _end_lapsed_shares(session, in_api)
                deliveries, cut_short = _place_queued_jobs(session) if all_ended else ([], True)
                break
            # Committed by itself, as it locks every worker's row and so holds up all heartbeats.
            _forgive_outage(session, silence.HAS_TOKEN, unserved)
            _forgive_outage(session, ~silence.HAS_TOKEN, gap)
            pools.forgive_outage(session, unserved)
            asked_at = now(session)
    if cut_short:
        again()
    return deliveries


def _forgive_outage(session: Session, whose: ColumnElement[bool], gap: float) -> None:
    """While no round ran, the database or every API may have been down, and then no lease could be renewed."""
    if gap > GAP_SECONDS:
        held = whose & (Worker.lease_until > now(session) - gap)
        silence.extend_leases(session, held, Worker.lease_until + (gap - GAP_SECONDS))


def _end_lapsed_shares(session: Session, in_api: bool) -> bool:
    """Say whether that was all of them."""
    if in_api:
        silence.wait_out(session)
    lapsed = session.execute(_LAPSED, given := {"time": now(session), "in_api": in_api}).all()
    for job_id, worker in lapsed[:MAX_LAPSES]:
        job = find_job(session, job_id, lock=True)
        # Asked again under the job's lock: the worker may have claimed or ended its allocation meanwhile.
        still = select(Allocation).join(Worker).where(_HAS_LAPSED, Allocation.job_id == job_id)
        if not (allocation := session.scalar(still.where(Worker.id == worker.id), given)):
            continue
        if allocation.claim is None:
            end_allocation(session, job, worker.id, Outcome.UNCLAIMED, f'the worker "{worker.name}" did not take it up')
        else:
            remember_loss(worker, allocation)
            fate = "was restarted" if worker.retired else "stopped answering"
            if worker.retired and worker.draining:
                fate = "left before the job had stopped"
            if worker.token and not session.get(WorkerToken, worker.token):
                fate = "had its token revoked"
            outcome = Outcome.RECLAIMED if worker.pool or worker.draining else Outcome.VANISHED
            end_allocation(session, job, worker.id, outcome, f'the worker "{worker.name}" {fate}')
    return len(lapsed) <= MAX_LAPSES


def _place_queued_jobs(session: Session) -> tuple[list[Delivery], bool]:
    """The messages to send, and whether the plan was cut short."""
    time = now(session)
    if session.scalars(_UNCLAIMED).one() >= MAX_UNCLAIMED:
        return [], False
    if not (growing := elastic.could_grow(session)) and not session.scalar(_ANY_QUEUED):
        pools.note_demand(session, {}, ())
        return [], False
    workers = (fleet := Fleet(session, CLAIM_SECONDS)).workers
    queue: list[QueuedJob] = []
    told: dict[str, str | None] = {}
    with_image: set[str] = set()
    for reason, ranks, asked_for, project, disk, unfit, *row in session.connection().execute(_QUEUE).yield_per(500):
        row.append(fleet.needs(asked_for, project, disk, unfit))
        queue.append(fleet.sized(QueuedJob(*row), ranks))
        told[row[0]] = reason
        if prefetching.has_image(asked_for):
            with_image.add(row[0])
    waiting = {job.id: job for job in queue if job.queued_at <= time}
    owners = _owners(session, {job.owner for job in queue} | {owner for owner, _ in growing.values()})
    away = platforms.expected_back(session, time, workers) if any(job.platform for job in queue) else {}
    nodes, running = fleet.nodes_and_jobs()
    decided = plan(nodes, running, list(waiting.values()), owners, fleet.drained, MAX_MOVES, away, fleet.supplies)

    _preempt(session, {victim: waiting[heir] for victim, heir in decided.preempted_for.items()}, decided.shrunk)
    elastic.grow(session, growing, decided.growth)
    faulty = sum(len(worker.faulty_devices) for worker in workers.values())
    out_of_service = f" ({faulty} out of service)" if faulty else ""
    reasons = {job_id: reason + out_of_service for job_id, reason in decided.reasons.items()}
    if fleet.supplies and decided.cut_short:
        reasons = {}  # the next round has them, with what the pools do
    elif fleet.supplies:
        stuck = {job_id for job_id, reason in decided.reasons.items() if reason != MAKING_ROOM}
        asked = demand(nodes, running, queue, fleet.supplies, owners, away, stuck)
        pools.note_demand(session, asked.wanted, asked.awaited)
        reasons |= {job_id: reason for job_id, reason in asked.reasons.items() if job_id in reasons}
    reasons = {job.id: BACKING_OFF for job in queue if job.id not in waiting} | reasons
    changed = list(islice((job_id for job_id, reason in reasons.items() if reason != told[job_id]), MAX_REASONS))
    turns = {job_id: turn for job_id, turn in decided.turns.items() if turn != waiting[job_id].turn}
    jobs = _lock_those(session, State.QUEUED, {*decided.gangs, *changed, *turns})
    deliveries = _start(session, decided, jobs, workers)
    for job_id in turns.keys() & jobs.keys():
        jobs[job_id].turn = turns[job_id]
    for job in (jobs[job_id] for job_id in changed if job_id in jobs):
        job.reason = reasons[job.id]
        add_event(session, job, "waiting", f"{job.reason[0].upper()}{job.reason[1:]}.")
    next_up = (waiting[job_id] for job_id in decided.reasons if job_id in with_image)
    prefetching.offer(session, nodes, (job for job in next_up if job.devices and not owners[job.owner].barred))
    return deliveries, decided.cut_short


def _lock_those(session: Session, state: State, job_ids: Collection[str]) -> dict[str, Job]:
    """Of these jobs, those that are still in `state`."""
    if not job_ids:
        return {}
    query = select(Job).where(Job.id.in_(job_ids)).options(defer(Job.spec)).with_for_update(key_share=True)
    return {
        job.id: job for job in session.scalars(query.execution_options(populate_existing=True)) if job.state is state
    }


def _preempt(session: Session, heirs: Mapping[str, QueuedJob], shrunk: set[str]) -> None:
    messages: dict[Stop, dict[Job, str]] = defaultdict(dict)
    for job in _lock_those(session, State.RUNNING, heirs.keys()).values():
        named = heirs[job.id].id if job.owner in (ADMIN, heirs[job.id].owner) else "another user's job"
        if job.id in shrunk:
            elastic.note_shrinking(session, job)
            messages[Stop.RESIZE][job] = f"Shrinking, to make room for {named}."
        else:
            messages[Stop.PREEMPT][job] = f"Making room for {named}, which is ahead of it in the queue."
    for stop, each in messages.items():
        ask_each_to_stop(session, stop, each)
    if Stop.PREEMPT in messages:
        counters.count(session, "preemptions", amount=len(messages[Stop.PREEMPT]))


def _start(
    session: Session, decided: Placement, jobs: Mapping[str, Job], workers: Mapping[str, Worker]
) -> list[Delivery]:
    if not decided.gangs:
        return []
    served = update(User).where(User.name == bindparam("user")).values(turn=bindparam("latest"))
    session.connection().execute(served, [{"user": name, "latest": turn} for name, turn in decided.served.items()])
    resuming = set(session.scalars(select(Checkpoint.job_id).where(Checkpoint.job_id.in_(decided.gangs))))
    deliveries = []
    for job_id, gang in decided.gangs.items():
        job = jobs.get(job_id)
        # A pause and a resume may have changed its devices.
        if job and (job.min_devices or job.devices) <= sum(map(len, gang.values())) <= job.devices:
            deliveries += _start_attempt(session, job, gang, [workers[name] for name in gang], job_id in resuming)
    return deliveries


def _owners(session: Session, names: set[str]) -> dict[str, Account]:
    """These users, and whoever had the latest turn, from which the next is counted."""
    latest = select(func.max(User.turn)).scalar_subquery()
    owners = {}
    for user in session.scalars(select(User).where(User.name.in_(names) | ((User.turn == latest) & (User.turn > 0)))):
        fault = f"the user {user.name} is disabled" if user.disabled else quotas.out_of_room(session, user)
        owners[user.name] = Account(user.turn, user.limits.get("devices"), fault and f"waiting, as {fault}")
    return owners


def _start_attempt(session: Session, job: Job, gang: Gang, workers: Sequence[Worker], resuming: bool) -> list[Delivery]:
    time = now(session)
    counters.observe(session, "queue_wait", time - job.queued_at)
    job.attempt += 1
    before, job.may_grow_since = job.ranks, None
    job.workers, job.ranks = [worker.name for worker in workers], sum(map(len, gang.values()))
    session.add(Attempt(job_id=job.id, number=job.attempt, workers=job.workers, ranks=job.ranks, placed_at=time))
    first_rank = 0
    for worker in workers:
        devices = list(gang[worker.id])
        allocation = Allocation(
            job_id=job.id, worker_id=worker.id, owner=job.owner, attempt=job.attempt, first_rank=first_rank
        )
        allocation.devices, allocation.placed_at = devices, time
        session.add(allocation)
        first_rank += len(devices)
    where = ", ".join(f'"{w.name}" ({len(gang[w.id])} of its {w.devices} {w.accelerator} devices)' for w in workers)
    move(session, job, State.RUNNING, "placed", f"Attempt {job.attempt} is placed on {where}.")
    if before and before != job.ranks:
        add_event(session, job, "resized", f"Its number of devices is now {job.ranks}, where it was {before}.")

    if not resuming:
        job.threads = _threads(job, gang, workers[0])
    _note_platform(session, job, platforms.platform_of(workers[0], gang[workers[0].id]), resuming)
    return [Delivery(worker.id, job.id, job.attempt) for worker in workers if not worker.token]


def _threads(job: Job, gang: Gang, first: Worker) -> int:
    """Each rank's. An elastic job's ranks leave cores for those that it may add."""
    if not (cpus := (job.needs or {}).get("cpus")):
        return first.threads if job.devices else 1
    ranks = min(job.devices, first.devices) if job.min_devices else max(map(len, gang.values()))
    return max(1, int(cpus) // max(1, ranks))


def _note_platform(session: Session, job: Job, platform: str, resuming: bool) -> None:
    if not resuming:
        job.platform, job.exact = platform, True
    elif platform != job.platform:
        job.exact = False
        message = f"The job began on {job.platform}, and now uses {platform}: its bits may differ."
        add_event(session, job, "platform_changed", f"{message} It is no longer exact.")
