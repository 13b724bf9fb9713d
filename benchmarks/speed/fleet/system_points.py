"""The API's CPU time for the system samples of 500 workers of 8 GPUs that each run one job, with PostgreSQL.

Each sample is parsed and stored by the code that the API runs, until every curve has been thinned. A worker's come
eight at a time, as those of one look at the heartbeats do. A job's each come in a report of its progress.
"""

import tempfile
import time

from benchmarks.speed.fleet.many_workers import DEVICES, USE
from paceline.plane.interface import Ticket, WorkerInfo
from paceline.plane.records import ProgressReport, SystemSample
from paceline.settings import Settings
from paceline.spec import parse_job
from paceline_control.plane import StorePlane
from paceline_control.scheduler.rounds import place
from paceline_control.services import Services
from paceline_control.store import system
from paceline_migrations import upgrade
from paceline_worker.system.sampling import LONGEST_SPAN
from tests.e2e.specs import WINE
from tests.harness.compose import Compose

WORKERS, TOGETHER, ROUNDS = 500, 8, system.MAX_POINTS + 20
SENT = SystemSample(age=0, seconds=LONGEST_SPAN, values=USE).model_dump_json()


def cost(work):
    began = time.process_time()
    for number in range(ROUNDS):
        work(number)
    return (time.process_time() - began) / ROUNDS


def main():
    with Compose() as compose, tempfile.TemporaryDirectory() as home:
        services = Services(Settings(home=home, database_url=compose.new_database()), timers=False)
        upgrade(services.database)
        plane, ids = StorePlane(services), [f"worker-{number}" for number in range(TOGETHER)]
        for each in ids:
            plane.register(WorkerInfo(each, each, "cuda", DEVICES, "simulated", 1, 600))
        services.jobs.submit("admin", parse_job(WINE))
        plane.claim(ticket := Ticket.new(*place(services.database)[0]))

        def sample():
            return SystemSample.model_validate_json(SENT)

        own = cost(lambda _: system.add_to_workers(services.database, {each: sample() for each in ids})) / TOGETHER
        bare = cost(lambda at: plane.report(ticket, at + 1, [ProgressReport(step=at)]))
        full = cost(lambda at: plane.report(ticket, ROUNDS + at + 1, [ProgressReport(step=at), sample()]))
    rate = WORKERS / LONGEST_SPAN
    print(f"A worker's sample takes {own * 1e3:.2f} ms, which is {own * rate:.1%} of a core for {WORKERS} workers.")
    print(f"A job's adds {(full - bare) * 1e3:.2f} ms to a report of {bare * 1e3:.2f} ms: {(full - bare) * rate:.1%}.")


if __name__ == "__main__":
    main()
