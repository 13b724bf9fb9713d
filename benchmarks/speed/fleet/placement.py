"""Placement on PostgreSQL, with 500 simulated workers of 8 devices and 10,000 queued jobs.

No round may take a second, no lease may lapse, and no share may go unclaimed. The rounds, heartbeats, claims and
endings are the product's own. The workers are threads of a second process: they share one pool of connections, train
nothing, and get their messages through a pipe.
"""

import logging
import multiprocessing
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
from sqlalchemy import func, insert, select

from benchmarks.setting import spread
from paceline.periodic import Periodic
from paceline.plane.interface import SupersededError, Ticket, WorkerInfo
from paceline.settings import Settings
from paceline.spec import JobSpec
from paceline.states import Directive, Outcome, State
from paceline_control.scheduler.rounds import place
from paceline_control.services import ROUND_SECONDS
from paceline_control.store import counters
from paceline_control.store.accounts.users import Users
from paceline_control.store.database import Database
from paceline_control.store.models import Allocation, Job, new_id
from paceline_control.store.queue.attempts import Claim
from paceline_control.store.queue.jobs import Jobs
from paceline_control.store.workers import Workers
from paceline_migrations import upgrade
from paceline_worker.worker import HEARTBEAT_SECONDS
from tests.e2e.specs import WINE
from tests.harness.compose import Compose
from tests.harness.processes import until

WORKERS, DEVICES, QUEUED = 500, 8, 10_000
USERS = [f"user-{number}" for number in range(40)]
LIMITED = dict.fromkeys(USERS[:8], 64)
SIZES = {1: 50, 2: 20, 4: 15, 8: 10, 16: 4, 64: 1}
PRIORITIES = {-1: 20, 0: 75, 1: 5}
FILL_SECONDS, BUSY_SECONDS = 80, 60
ENDINGS_A_SECOND = 5
URGENT = [8, 1, 64, 2, 16, 512, 4, 32]
URGENT_SECONDS = 2
HEARTBEAT_THREADS, SUPERVISOR_THREADS = 4, 4
TARGET_SECONDS = 1.0


class Fleet:
    """Each thread of heartbeats serves its workers in turn, and falls behind if the machine is too slow."""

    def __init__(self, url):
        self.database = Database(url)
        self.workers = Workers(self.database)
        lease = Settings().lease_seconds
        self.offers = [
            WorkerInfo(new_id("worker"), f"w{n}", "cuda", DEVICES, "simulated", 1, lease) for n in range(WORKERS)
        ]
        self.supervisors = ThreadPoolExecutor(SUPERVISOR_THREADS)
        self.tasks, self.beats = [], []
        self.lock = threading.Lock()
        self.offered, self.claims = set(), {}
        self.over = threading.Event()

    def run(self, pipe):
        for offer in self.offers:
            self.workers.register(offer)
        with ThreadPoolExecutor(HEARTBEAT_THREADS) as hearts:
            began = time.monotonic()
            beating = [hearts.submit(self.beat, self.offers[n::HEARTBEAT_THREADS]) for n in range(HEARTBEAT_THREADS)]
            pipe.send("ready")
            try:
                while (message := pipe.recv()) != "over":
                    if message == "finish a job":
                        self.finish()
                    else:
                        for delivery in message:
                            self.take(tuple(delivery))
            finally:
                self.over.set()
            seconds = time.monotonic() - began
        for task in [*beating, *self.tasks]:
            task.result()
        silences, costs = zip(*self.beats, strict=True)
        pipe.send((len(costs) / seconds, max(silences), sum(costs) / len(costs)))

    def beat(self, offers):
        heard = [time.monotonic()] * len(offers)
        while not self.over.is_set():
            began = time.monotonic()
            for number, offer in enumerate(offers):
                time.sleep(max(0, began + HEARTBEAT_SECONDS * number / len(offers) - time.monotonic()))
                spent = time.thread_time()
                orders = self.workers.renew(offer, draining=False)
                self.beats.append((time.monotonic() - heard[number], time.thread_time() - spent))
                heard[number] = time.monotonic()
                for attempt, order in orders.items():
                    if order is Directive.CLAIM:
                        self.take((offer.id, *attempt))
                    elif order is not Directive.RUN:
                        self.end((offer.id, *attempt), Outcome.STOPPED)

    def take(self, share):
        def claim():
            (taken := Claim(self.database, Ticket.new(*share))).take()
            with self.lock:
                self.claims[share] = taken

        with self.lock:
            if share not in self.offered:
                self.offered.add(share)
                self.supervise(claim)

    def end(self, share, outcome):
        with self.lock:
            if claim := self.claims.pop(share, None):
                self.supervise(lambda: claim.end(outcome))

    def finish(self):
        with self.lock:
            shares = list(self.claims)
        chosen = random.choice([share[1] for share in shares] or [None])
        for share in shares:
            if share[1] == chosen:
                self.end(share, Outcome.FINISHED)

    def supervise(self, work):
        def unless_superseded():
            with suppress(SupersededError):
                work()

        self.tasks.append(self.supervisors.submit(unless_superseded))


def simulate(url, pipe):
    Fleet(url).run(pipe)


class Service:
    """The queue, and the rounds of one API."""

    def __init__(self, url, pipe):
        self.database = Database(url)
        upgrade(self.database)
        self.jobs = Jobs(self.database, Settings())
        self.pipe, self.sending = pipe, threading.Lock()
        self.random = random.Random(0)
        self.rounds, self.faults = [], []
        self.scheduler = Periodic("scheduler", self.round, ROUND_SECONDS)

    def send(self, message):
        with self.sending:
            self.pipe.send(message)

    def round(self):
        began, spent = time.monotonic(), time.thread_time()
        try:
            deliveries = place(self.database, again=self.scheduler.wake)
        except Exception as error:
            self.faults.append(error)
            raise
        self.rounds.append((time.monotonic() - began, time.thread_time() - spent))
        self.send(deliveries)

    def draw(self, weights):
        return self.random.choices(list(weights), list(weights.values()))[0]

    def submit(self, owner, devices, priority):
        self.jobs.submit(owner, JobSpec(**WINE, resources={"devices": devices}, priority=priority))
        self.scheduler.wake()

    def queue_up(self):
        """Copies of a submitted job: enough to fill the cluster, and to leave the queue its length."""
        for name in USERS:
            Users(self.database).create(name, {"devices": LIMITED[name]} if name in LIMITED else {})
        self.submit(USERS[0], 1, 0)
        with self.database.write() as session:
            posted = dict(session.execute(select(Job.__table__)).one()._mapping)
            del posted["number"]
            rows = []
            for age in range(QUEUED + WORKERS * DEVICES // 3):
                times = dict.fromkeys(("submitted_at", "queued_at"), posted["queued_at"] - age)
                wish = {"devices": self.draw(SIZES), "priority": self.draw(PRIORITIES)}
                rows.append(posted | times | wish | {"id": new_id("job"), "owner": self.random.choice(USERS)})
            session.execute(insert(Job), rows)
        with self.database.engine.begin() as connection:  # as autovacuum would, within a minute
            connection.exec_driver_sql("ANALYZE")

    def devices_in_use(self):
        with self.database.read() as session:
            return (
                session.scalar(
                    select(func.sum(func.json_array_length(Allocation.devices))).where(Allocation.claim != "")
                )
                or 0
            )

    def keep_busy(self):
        """Each job that ends is followed by a new one."""
        began = time.monotonic()
        for tick in range(BUSY_SECONDS * ENDINGS_A_SECOND):
            time.sleep(max(0, began + tick / ENDINGS_A_SECOND - time.monotonic()))
            self.send("finish a job")
            self.submit(self.random.choice(USERS), self.draw(SIZES), self.draw(PRIORITIES))
            turn, rest = divmod(tick, URGENT_SECONDS * ENDINGS_A_SECOND)
            if not rest:
                self.submit(USERS[-1], URGENT[turn % len(URGENT)], 2)

    def report(self, phase):
        """Of the rounds since the last report. Gives the longest."""
        rounds, self.rounds = self.rounds, []
        seconds, spent = zip(*rounds, strict=True)
        with self.database.read() as session:
            queued = session.scalar(select(func.count()).where(Job.state == State.QUEUED))
        print(f"{phase}: {self.devices_in_use():,} devices in use and {queued:,} jobs queued at the end")
        print(f"  a round, s: {spread(seconds, 3)}\n  of that, its own CPU: {spread(spent, 3)}", flush=True)
        return max(seconds)


def main():
    logging.basicConfig()
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with Compose() as compose:
        service = Service(url := compose.new_database(), ours)
        service.queue_up()
        fleet = context.Process(target=simulate, args=[url, theirs], daemon=True)
        fleet.start()
        theirs.close()
        ours.recv()
        print(f"load average at the start: {psutil.getloadavg()[0]:.1f}, on {psutil.cpu_count()} cores")
        with service.scheduler:
            began = time.monotonic()
            until(lambda: service.devices_in_use() == WORKERS * DEVICES, FILL_SECONDS, "a full cluster", pause=0.25)
            longest = service.report(f"filling, which took {time.monotonic() - began:.1f} s")
            service.keep_busy()
        longest = max(longest, service.report(f"{BUSY_SECONDS} s of endings and urgent jobs"))
        service.send("over")
        rate, silence, cost = ours.recv()
        with service.database.read() as session:
            totals = counters.totals(session)
    ended = Counter({outcome: int(count) for outcome, count in totals["attempts"].items()})
    print(f"heartbeats: {rate:,.0f} a second of {WORKERS / HEARTBEAT_SECONDS:,.0f}, each {cost * 1e3:.2f} ms of CPU")
    print(f"attempts that ended: {dict(ended)}; preemptions: {totals['preemptions'].get('', 0):.0f}")
    print(f"the longest round: {longest:.3f} s; rounds that failed: {len(service.faults)}")
    lease = Settings().lease_seconds
    print(f"the longest silence of a worker: {silence:.1f} s, against a lease of {lease:g} s")
    print(
        f"attempts lost to a lapsed lease: {ended[Outcome.VANISHED]}; to an unclaimed share: {ended[Outcome.UNCLAIMED]}"
    )
    lost = ended[Outcome.VANISHED] + ended[Outcome.UNCLAIMED]
    return bool(longest >= TARGET_SECONDS or silence >= lease or lost or service.faults)


if __name__ == "__main__":
    sys.exit(main())
