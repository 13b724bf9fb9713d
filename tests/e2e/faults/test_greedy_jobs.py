"""Jobs that take too much, beside one that does not. The first service has a real disk of 200 MB."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

from paceline import Client
from paceline.client import ApiError
from paceline_worker.disk import walk
from tests.e2e.commands import await_line, folder_of, log, output_of, python, run
from tests.e2e.specs import HOLD, WINE, digits, story
from tests.harness import greedy
from tests.harness.cgroups import own_cgroups
from tests.harness.compose import program
from tests.harness.mounts import after
from tests.harness.processes import until
from tests.harness.results import result_of, succeed, train
from tests.harness.scripts import Script
from tests.harness.services import HOOKS, Embedded

pytestmark = pytest.mark.slow

CAPS = {"memory": "100MB", "processes": 50, "disk": "10MB"}
SAVING = "import os, pathlib\npathlib.Path(os.environ['PACELINE_OUTPUT'], 'model.json').write_text('[1]')\n"
"""It is killed too soon after for any checkpoint but the one that its agent takes of what it has left."""


@pytest.fixture(scope="module")
def boxed(tmp_path_factory):
    """Sandboxed, with a watchdog. Its database, its objects and its worker's scratch share one small disk."""
    program("bwrap")
    folder = tmp_path_factory.mktemp("greedy")
    (disk := folder / "disk").mkdir()
    (home := folder / "home").mkdir(mode=0o700)
    settings = {"PACELINE_DATABASE_URL": f"sqlite:///{disk}/paceline.db", "PACELINE_STORAGE_URL": f"file://{disk}/o"}
    settings |= {"PACELINE_SECRET_KEY": "k" * 40, "PACELINE_ALLOW_USER_CODE": "sandboxed", "PYTHONPATH": HOOKS}
    service = Embedded(folder, "--devices", 4, "--accelerator", "cpu", **settings)
    binds = (
        f"mkdir {disk}/{n} && mkdir -p {home}/{n} && mount --bind {disk}/{n} {home}/{n}" for n in ("cache", "scratch")
    )
    service.process.command[:0] = after(" && ".join([f"mount -t tmpfs -o size=200000000 tmpfs {disk}", *binds]))
    with service:
        service.disk = Path(f"/proc/{service.process.popen.pid}/root{disk}")
        service.greedy = Client(service.url, service.client.create_user("greedy", stored_bytes=50_000_000)["token"])
        yield service


@pytest.fixture(scope="module")
def with_cgroups(tmp_path_factory):
    parents = own_cgroups().parents
    settings = {"PACELINE_ALLOW_USER_CODE": True, "PACELINE_CGROUPS": True, "PYTHONPATH": HOOKS}
    with Embedded(tmp_path_factory.mktemp("cgroups"), "--devices", 4, "--accelerator", "cpu", **settings) as service:
        service.greedy = Client(service.url, service.client.create_user("greedy")["token"])
        service.cgroups_seen = []
        yield service
        made = [Path(line.split(":")[2]).name for line in service.cgroups_seen if "paceline-job" in line]
        assert not any((parent / name).exists() for parent in parents.values() for name in made)


@pytest.fixture(autouse=True)
def no_job_outlasts_its_test(boxed):
    yield
    for job in boxed.client.jobs():
        if job["state"] in {"queued", "running"}:
            boxed.client.cancel(job["id"])


def failure(job):
    assert (job["state"], job["attempt"]) == ("failed", 1), job
    return job["error"]["kind"], job["error"]["message"]


@pytest.mark.parametrize("name", ["boxed", "with_cgroups"])
def test_greedy_scripts_fail_or_are_held_alone_and_another_users_job_has_its_usual_bits(name, request, tmp_path):
    service = request.getfixturevalue(name)
    usual = result_of(service.client, train(service.client, digits(compile=False))["id"])
    script = Script(tmp_path, at=HOLD, action="hold")
    neighbour = service.client.submit(digits(compile=False, name=script.name))["id"]
    script.await_hold()
    service.cgroups_seen = log(service.greedy, train(service.greedy, {"command": "cat /proc/self/cgroup"})["id"])
    assert any("paceline-job" in line for line in service.cgroups_seen) == (name == "with_cgroups")

    cases = [(greedy.MEMORY, "memory"), (greedy.PROCESSES, "processes"), (greedy.files("$HOME", 30), "disk")]
    if name == "boxed":
        cases += [(greedy.files("/dev/shm", 200), "memory"), (greedy.files("/fill", 200), "memory")]
        cases += [(greedy.files("/tmp", 30), "disk"), (greedy.files("$HF_HOME", 30), "disk")]
    else:  # it has the machine's own home folder
        cases[-1] = (greedy.files("$PACELINE_OUTPUT/../tmp", 30), "disk")
    ids = [
        service.greedy.submit({"command": ["python", "-c", SAVING + source], "resources": CAPS})["id"]
        for source, _ in cases
    ]
    expected = {
        "memory": ("out_of_memory", "limit of 100 MB of memory, which `resources.memory` sets"),
        "processes": ("process_limit", "limit of 50 processes and threads, which `resources.processes` sets"),
        "disk": ("disk_limit", "limit of 10 MB of disk, which `resources.disk` sets"),
    }
    for job_id, (source, limit) in zip(ids, cases, strict=True):
        kind, message = failure(service.greedy.wait(job_id, 90))
        assert (kind, expected[limit][1] in message) == (expected[limit][0], True), (source, message)
        assert output_of(service.greedy, job_id) == {"model.json": b"[1]"}, source

    spinning = service.greedy.submit(python(greedy.cores(3), resources={"cpus": 1}))["id"]
    script.release()
    assert result_of(service.client, succeed(service.client, neighbour)["id"]) == usual
    used, seen = log(service.greedy, succeed(service.greedy, spinning)["id"])[-1].split()
    assert (float(used) < 1.6, int(seen)) == (True, len(os.sched_getaffinity(0)))


def test_a_job_that_passed_a_limit_goes_on_from_its_checkpoint_with_a_larger_one(boxed):
    source = """
    print("resumed", (out / "model").exists())
    (out / "model").write_text("weights")
    job.save(1)
    held = b"x" * 150_000_000
    time.sleep(40 if attempt == 1 else 0.5)
    """
    job = run(boxed.greedy, python(source, resources={"memory": "100MB"}))
    assert "paceline resume --memory" in failure(job)[1]
    job = succeed(boxed.greedy, boxed.greedy.resume(job["id"], memory="300MB")["id"])
    assert (log(boxed.greedy, job["id"])[-1], job["spec"]["resources"]["memory"]) == ("resumed True", 300_000_000)
    assert "memory is 300 MB, where it was 100 MB" in story(boxed.greedy, job["id"])


def test_the_workers_copies_of_a_scripts_output_are_not_held_against_it(boxed):
    source = "(out / 'model').write_bytes(os.urandom(8_000_000)); job.save(1); time.sleep(1)"
    job = train(boxed.greedy, python(source, resources={"disk": "10MB"}))
    assert len(output_of(boxed.greedy, job["id"])["model"]) == 8_000_000


@pytest.mark.thorough
def test_own_trainers_and_the_building_of_packages_are_held_too(boxed, with_cgroups, tmp_path):
    build = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    code = folder_of(
        {"p/backend.py": greedy.PROCESSES, "p/pyproject.toml": build, "net.py": greedy.PROCESSES}, tmp_path
    )
    trainer = WINE | {"trainer": {"kind": "supervised", "network": "net:build"}}
    specs = [
        each | {"code": code, "resources": {"processes": 80}}
        for each in (trainer, {"command": "true", "packages": ["./p"]})
    ]
    jobs = [(each.greedy, each.greedy.submit(spec)["id"]) for each in (boxed, with_cgroups) for spec in specs]
    assert [failure(client.wait(job_id, 120))[0] for client, job_id in jobs] == ["process_limit"] * 4


def test_a_script_with_a_dataloader_is_not_killed_for_what_its_processes_share(boxed):
    source = """
    import psutil, torch
    rows = torch.ones(100, 250_000)
    loader = iter(torch.utils.data.DataLoader(rows, batch_size=2, num_workers=4, persistent_workers=True))
    total = sum(batch.sum().item() for batch in loader)
    time.sleep(1)
    print(total, sum(each.memory_info().rss for each in psutil.Process().children()) > 700e6)
    """
    job = run(boxed.greedy, python(source, resources={"memory": "700MB", "devices": 2}), seconds=120)
    lines = log(boxed.greedy, job["id"])
    assert (job["state"], lines[-1:]) == ("succeeded", ["25000000.0 True"]), "\n".join(lines)


@pytest.mark.parametrize("devices", [1, 4])
def test_a_user_with_a_quota_of_50_mb_cannot_fill_the_services_disk_with_scratch_files(boxed, devices):
    job = run(boxed.greedy, python(greedy.files("$TMPDIR"), resources={"devices": devices}), seconds=45)
    kind, message = failure(job)
    assert (kind, "`resources.disk`" in message) == ("disk_limit", True), message
    assert devices == 4 or "its share of the worker" in message
    assert boxed.http.get("/readyz").status_code == 200


def test_on_a_disk_with_no_byte_free_readyz_says_so_and_a_cancel_works(boxed, tmp_path):
    client = boxed.client
    running = client.submit({"command": "echo up; sleep 60"})["id"]
    waiting = [client.submit({"command": "true", "resources": {"devices": 64}})["id"] for _ in range(20)]
    await_line(client, running, "up")
    (tmp_path / "data").write_bytes(bytes(1000))
    with (boxed.disk / "filler").open("wb", buffering=0) as filler:

        def fill():
            with suppress(OSError):
                for _ in range(300):
                    filler.write(bytes(10**6))

        until(lambda: fill() or sum(each.st_size for each in walk([boxed.disk / "cache"])) < 10**6, what="evictions")
        fill()
        ready = boxed.http.get("/readyz")
        assert (ready.status_code, ready.json()["detail"]) == (503, "the disk is full: database, storage")
        with pytest.raises(ApiError, match="No space left"):
            client.upload(tmp_path / "data")
        for job_id in [running, *waiting]:
            fill()
            assert client.wait(client.cancel(job_id)["id"], 30)["state"] == "cancelled"
        client.delete(running)
    (boxed.disk / "filler").unlink()
    until(lambda: boxed.http.get("/readyz").status_code == 200)
