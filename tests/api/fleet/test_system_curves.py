"""What jobs and workers use: how it is stored and thinned, and where it is shown."""

import json
from datetime import datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import update
from typer.testing import CliRunner

from paceline import Client
from paceline.errors import NotFoundError
from paceline.plane.interface import WorkerInfo
from paceline.plane.records import SystemSample, TrackerRun
from paceline.plane.remote import RemotePlane, connect
from paceline.settings import Settings
from paceline.states import Outcome
from paceline_cli.main import app
from paceline_control.store import system
from paceline_control.store.models import Allocation
from tests.api.acting import Running, on_sqlite, post

WEEK, SPAN = 7 * 86_400, 15
USE = {"cpu": 1.5, "memory_bytes": 2e9, "disk_bytes": 3e6}
USE |= {"gpu/1/utilization": 97, "gpu/1/memory_bytes": 6e10, "gpu/1/watts": 350.5}


def sample(age=0, **values):
    return SystemSample(age=age, seconds=SPAN, values=values)


@pytest.fixture
def client(http):
    with Client(str(http.base_url), "the-token") as made:
        yield made


@on_sqlite
def test_a_week_long_job_keeps_a_bounded_number_of_points_with_its_peak_and_its_mean(http, backend, client):
    job_id, job = post(http), Running(backend)
    with backend.database.write() as session:
        session.execute(update(Allocation).values(placed_at=Allocation.placed_at - WEEK))
    peak_at, counts = 2 * 86_400, []
    for first in range(0, WEEK, 280 * SPAN):
        ages = range(first + SPAN, first + 281 * SPAN, SPAN)
        job.report(*(sample(age, cpu=age // SPAN % 4, memory_bytes=9e9 if age == peak_at else 1e9) for age in ages))
        counts += [len(client.system(job_id))] if first % (12 * 280 * SPAN) == 0 else []
    points = client.system(job_id)
    times = [datetime.fromisoformat(each["time"]).timestamp() for each in points]
    assert 150 <= min(*counts, len(points)) <= max(*counts, len(points)) <= 601
    assert (times == sorted(times), sum(each["seconds"] for each in points)) == (True, WEEK)
    assert max(each["seconds"] for each in points) <= WEEK / 150
    assert sum(each["seconds"] * each["values"]["cpu"] for each in points) / WEEK == pytest.approx(1.5, abs=0.005)
    ((end, peak),) = (
        (at, each) for at, each in zip(times, points, strict=True) if each["values"]["memory_bytes"] > 1e9
    )
    assert peak["values"]["memory_bytes"] == 9e9
    assert end - peak["seconds"] <= times[-1] - WEEK + peak_at <= end + 1
    assert client.system(job_id, after=points[-2]["number"]) == points[-1:]


def test_thinning_joins_no_two_attempts(http, backend, client, monkeypatch):
    monkeypatch.setattr(system, "MAX_POINTS", 8)
    job_id = post(http)
    for attempt in (1, 2, 3):
        (job := Running(backend)).report(*[sample(cpu=attempt)] * 7)
        job.claim.end(Outcome.STOPPED)
    points = [(each["attempt"], each["values"]["cpu"], each["seconds"]) for each in client.system(job_id)]
    assert (len(points) <= 11, {each[:2] for each in points}) == (True, {(1, 1), (2, 2), (3, 3)})
    assert sum(each[2] for each in points) == 21 * SPAN


def test_a_token_workers_heartbeats_bring_its_curves_which_are_bounded_and_outlast_a_restart(http, client, monkeypatch):
    monkeypatch.setattr(system, "MAX_POINTS", 8)
    planes = {}
    for name in ("lab", "other"):
        token = client.create_worker_token(name)["token"]
        planes[name] = RemotePlane(connect(Settings(url=str(http.base_url), worker_token=token)))
    for life, beats in ((1, 12), (2, 1)):
        planes["lab"].register(info := WorkerInfo(f"worker-{life}", "rack/1", "cpu", 1, "p", 1, 0.01))
        for beat in range(beats):
            planes["lab"].heartbeat(info, False, sample(cpu=life, memory_bytes=100 - beat))
    with pytest.raises(NotFoundError):
        planes["other"].heartbeat(info, False, sample(cpu=99))
    points = client.worker_system("rack/1")
    assert (len(points) <= 9, sum(each["seconds"] for each in points)) == (True, 13 * SPAN)
    assert (points[0]["values"], points[0]["worker"]) == ({"cpu": 1, "memory_bytes": 100}, "rack/1")
    assert client.worker_system("worker-2") == points[-1:]
    assert [each["system"] for each in client.workers()] == [{"cpu": 2, "memory_bytes": 100}]
    assert http.get("/v1/workers/rack/system").status_code == 404


@pytest.mark.parametrize("values", [{"cpu": float("nan")}, {"cpu": -1}, {"gpu/0/watts\n": 1}, {"<b>": 1}])
def test_a_sample_has_only_known_names_and_amounts(values):
    with pytest.raises(ValueError, match="values"):
        sample(**values)


def test_prometheus_has_the_latest_of_each_worker_and_of_the_running_jobs_that_the_caller_sees(ada, user, backend):
    def scraped(caller):
        families = text_string_to_metric_families(caller.get("/metrics").text)
        found = (each for family in families for each in family.samples)
        ours = ("paceline_job_", "paceline_worker_")
        return {
            (each.name[9:], *sorted(each.labels.values())): each.value for each in found if each.name.startswith(ours)
        }

    job_id, job = post(ada), Running(backend)
    job.report(sample(cpu=9), sample(**USE))
    job.plane.heartbeat(job.offer, False, sample(**{"cpu": 2, "gpu/0/watts": 70}))
    of_worker = {("worker_cpu_cores", "w"): 2, ("worker_gpu_watts", "0", "w"): 70}
    assert scraped(user("bob")) == of_worker
    assert scraped(ada) == of_worker | {
        ("job_cpu_cores", job_id, "w"): 1.5,
        ("job_memory_bytes", job_id, "w"): 2e9,
        ("job_disk_bytes", job_id, "w"): 3e6,
        ("job_gpu_utilization_percent", "1", job_id, "w"): 97,
        ("job_gpu_memory_bytes", "1", job_id, "w"): 6e10,
        ("job_gpu_watts", "1", job_id, "w"): 350.5,
    }
    job.claim.end(Outcome.STOPPED)
    Running(backend)
    assert scraped(ada) == of_worker


@on_sqlite
def test_status_says_what_a_job_uses_its_peaks_and_where_its_run_is(http, backend):
    def run(*words):
        environment = {"PACELINE_URL": str(http.base_url), "PACELINE_TOKEN": "the-token"}
        return " ".join(CliRunner().invoke(app, words, env=environment, catch_exceptions=False).stdout.split())

    job_id, job = post(http), Running(backend)
    link = TrackerRun(tracker="wandb", url="https://wandb.example/a/b/runs/c")
    job.report(sample(memory_bytes=7e9), link, sample(**USE), link)
    job.plane.heartbeat(job.offer, False, sample(cpu=2))
    assert (
        "peak memory host 7.0 GB, device 60.0 GB using 1.50 cores, 2.0 GB of memory and 3.0 MB of disk on w "
        f"GPU 1: 97%, 60.0 GB, 350 W tracker {link.url} attempt"
    ) in run("status", job_id)
    assert run("system", job_id).endswith("w 2.0 GB 1.50 3.0 MB 97% 60.0 GB 350 W")
    assert [each["values"] for each in json.loads(run("system", "--worker", "w", "--json"))] == [{"cpu": 2}]
    job.claim.end(Outcome.FINISHED)
    assert ("using" in run("status", job_id), "host 7.0 GB" in run("status", job_id)) == (False, True)
