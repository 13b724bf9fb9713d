"""5 and then 500 simulated token workers on one API, with PostgreSQL.

No lease may lapse, and the 500 may take no more of the database's connections than the 5. A worker is two threads that
call the API through the product's own `RemotePlane`. It always holds a job and trains nothing. It reports progress as
often as a trainer does, unless the API asks for a slower pace, as a worker's outbox does. It also
sends the system samples of itself and its job, unless it is given `--no-samples`.
"""

import argparse
import multiprocessing
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
from sqlalchemy import func, select, text

from benchmarks.setting import cluster, memory
from paceline.errors import OutageError
from paceline.plane.interface import SupersededError, Ticket, WorkerInfo
from paceline.plane.records import ProgressReport, Started, SystemSample
from paceline.plane.remote import RemotePlane, connect
from paceline.retries import retry
from paceline.settings import Settings
from paceline.states import Directive, Outcome
from paceline_control.store import counters
from paceline_control.store.database import Database
from paceline_control.store.models import Allocation, new_id
from paceline_trainers.engine.reporting.progress import REPORT_SECONDS
from paceline_worker.system.sampling import LONGEST_SPAN
from tests.e2e.specs import WINE
from tests.harness.processes import until

FEW, DEVICES = 5, 8
JOB_SECONDS = (30, 90)
CONNECTIONS = text(
    "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
)
USE = {"cpu": 31.5, "memory_bytes": 4e11, "disk_bytes": 1e12} | {
    f"gpu/{gpu}/{name}": value
    for gpu in range(DEVICES)
    for name, value in {"utilization": 97.125, "memory_bytes": 6e10, "watts": 350.125}.items()
}


def samples(span):
    """Each `next` gives a list, which has a sample if one is due."""
    began = time.monotonic()
    due = began + random.uniform(0, LONGEST_SPAN)
    while True:
        is_due = bool(span) and time.monotonic() >= due
        due += span * is_due
        yield [SystemSample(age=time.monotonic() - began, seconds=span, values=USE)] if is_due else []


class Simulated:
    def __init__(self, settings, number, over, span):
        self.span = span
        self.plane, self.over = RemotePlane(connect(settings)), over
        self.info = WorkerInfo(new_id("worker"), f"w{number}", "cuda", DEVICES, "simulated", 1, settings.lease_seconds)
        self.random, self.jobs = random.Random(number), {}
        self.silence, self.reports = 0.0, 0

    def work(self):
        self.plane.register(self.info)
        heard, own = time.monotonic(), samples(self.span)
        with ThreadPoolExecutor(2) as supervisors:
            while not self.over.is_set():
                with suppress(OutageError):
                    for job, attempt, directive, _ in self.plane.heartbeat(self.info, False, *next(own)):
                        if directive is Directive.CLAIM and (job, attempt) not in self.jobs:
                            self.jobs[job, attempt] = supervisors.submit(
                                self.hold, Ticket.new(self.info.id, job, attempt)
                            )
                    self.silence, heard = max(self.silence, time.monotonic() - heard), time.monotonic()
        for job in self.jobs.values():
            job.result()

    def hold(self, ticket):
        with suppress(SupersededError):
            retry(lambda: self.plane.claim(ticket))
            ends, batch, record = time.monotonic() + self.random.uniform(*JOB_SECONDS), 1, Started(progress={"step": 0})
            its = samples(self.span)
            while time.monotonic() < ends:
                retry(partial(self.plane.report, ticket, batch, [record, *next(its)]))
                self.reports, batch, record = self.reports + 1, batch + 1, ProgressReport(step=batch)
                if self.over.wait(min(max(REPORT_SECONDS, self.plane.pace()), ends - time.monotonic())):
                    return
            retry(lambda: self.plane.end(ticket, Outcome.FINISHED, None, None))


def simulate(url, token, count, span, pipe):
    settings, over = Settings(url=url, worker_token=token), threading.Event()
    workers = [Simulated(settings, number, over, span) for number in range(count)]
    with ThreadPoolExecutor(count) as threads:
        working = [threads.submit(worker.work) for worker in workers]
        pipe.recv()
        before = sum(worker.reports for worker in workers)
        pipe.recv()
        pipe.send((max(worker.silence for worker in workers), sum(worker.reports for worker in workers) - before))
        over.set()
    for each in working:
        each.result()


def measure(count, arguments):
    """Gives the most connections, and the attempts that were lost."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with cluster(workers=0) as service:
        client, api = service.client, psutil.Process(service.apis[0].popen.pid)
        database = Database(service.settings["PACELINE_DATABASE_URL"], idle_connections=1)
        token = client.create_worker_token("fleet")["token"]
        for _ in range(count * (2 + arguments.seconds // JOB_SECONDS[0]) // 2 + 5):
            client.submit(WINE | {"resources": {"devices": DEVICES}})
        span = 0 if arguments.no_samples else LONGEST_SPAN
        fleet = context.Process(target=simulate, args=[service.apis[0].url, token, count, span, theirs], daemon=True)
        fleet.start()
        peak, told_at = 0, 0.0

        def look():
            nonlocal peak, told_at
            with database.read() as session:
                peak = max(peak, session.scalar(CONNECTIONS))
                held = session.scalar(select(func.count()).where(Allocation.claim != ""))
                if count > FEW and time.monotonic() > told_at + 10:
                    ended, told_at = counters.totals(session)["attempts"], time.monotonic()
                    print(
                        f"  {held} jobs held, {peak} connections, API at {api.cpu_percent():.0f}%",
                        dict(ended),
                        flush=True,
                    )
            return held

        until(lambda: look() >= 0.95 * count, 180, "every worker to hold a job", pause=0.2)
        ours.send("measure")
        began, spent = time.monotonic(), sum(api.cpu_times()[:2])
        until(lambda: look() >= 0 and time.monotonic() > began + arguments.seconds, 2 * arguments.seconds, pause=0.1)
        cores = (sum(api.cpu_times()[:2]) - spent) / arguments.seconds
        with database.read() as session:
            ended = Counter({outcome: int(n) for outcome, n in counters.totals(session)["attempts"].items()})
        ours.send("over")
        silence, reports = ours.recv()
        fleet.join()
        assert fleet.exitcode == 0
        print(f"{count} workers: at most {peak} connections; the API took {cores:.2f} cores", end=" ")
        print(f"and {memory(api.pid, 'VmHWM'):.0f} MB; {reports / arguments.seconds:.0f} reports a second")
        print(
            f"  the longest wait for a heartbeat's reply: {silence:.1f} s; attempts that ended: {dict(ended)}",
            flush=True,
        )
        return peak, ended[Outcome.VANISHED] + ended[Outcome.UNCLAIMED]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=500)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--no-samples", action="store_true")
    arguments = parser.parse_args()
    (few, _), (many, lost) = (measure(count, arguments) for count in (FEW, arguments.workers))
    return bool(lost or many > few)


if __name__ == "__main__":
    sys.exit(main())
