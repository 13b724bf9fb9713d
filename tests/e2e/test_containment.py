"""Whatever one user's job does, it ends, frees its devices, and leaves another user's job its usual bits."""

import contextlib
import resource
import textwrap
import threading

import pytest

from paceline import Client
from tests.e2e.conftest import assert_nothing_is_left
from tests.e2e.specs import WINE, digits, kinds, story, undisturbed
from tests.harness.processes import until
from tests.harness.results import result_of, succeed
from tests.harness.scripts import Script
from tests.harness.services import HOOKS, Embedded
from tests.trainers.jobs import written

MEMORY_CAP = 3 << 30

NETWORK = """
import multiprocessing, os, pathlib, sys, time, torch

class Network(torch.nn.Module):
    def __init__(self, shape, outputs, width):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(shape[0], width), torch.nn.Linear(width, outputs))
        self.calls = 0

    def forward(self, rows):
        self.calls += self.training
        if self.training and self.calls == 5:
{}
        return self.layers(rows)

def build(shape, outputs, width=4):
    return Network(shape, outputs, width)
"""


def doing(action, tmp_path, width=4, **more):
    """A job whose own code does this in the fifth step of each attempt."""
    source = NETWORK.format(textwrap.indent(textwrap.dedent(action), " " * 12))
    trainer = {"kind": "supervised", "network": {"factory": "mine:build", "args": {"width": width}}}
    settings = {"epochs": 2, "batch_size": 32, "checkpoint": {"every_steps": 2}}
    return WINE | {"code": written({"mine.py": source}, tmp_path), "trainer": trainer} | settings | more


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    settings = {"PYTHONPATH": HOOKS, "PACELINE_ALLOW_USER_CODE": True, "CXX": "/opt/c++", "TRITON_CACHE_DIR": "/t"}
    settings |= {"PACELINE_GRACE_SECONDS": 2, "PACELINE_DEVICE_CHECK_SECONDS": 1, "TORCHINDUCTOR_CACHE_DIR": "/i"}
    service = Embedded(tmp_path_factory.mktemp("contained"), "--devices", 3, "--accelerator", "cpu", **settings)
    service.process.options["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP,) * 2)
    with service:
        yield service


def new_user(service, name, **limits):
    token = service.http.post("/v1/users", json={"name": name, "limits": limits}).json()["token"]
    return Client(service.url, token)


@pytest.fixture(scope="module")
def neighbour(shared):
    return new_user(shared, "neighbour")


@pytest.fixture
def up(shared, neighbour, tmp_path):
    """The service, on which a second user's job trains during the test."""
    usual, script = undisturbed(neighbour), Script(tmp_path, sleep=0.003)
    job_id = neighbour.submit(digits(name=script.name))["id"]
    yield shared
    assert succeed(neighbour, job_id)["attempt"] == 1
    assert result_of(neighbour, job_id) == usual
    assert_nothing_is_left(shared.client, [shared.process])


def run(client, spec):
    return client.wait(client.submit(spec)["id"], 120)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (r'print("\udc80"); raise ValueError("caf\udc80\0")', r"ValueError: caf\udc80\x00"),
        ('raise type("Odd", (BaseException,), {"__str__": lambda self: 1 / 0})', "Odd: <exception str() failed>"),
        ('sys.stderr.close(); raise KeyError("x" * 10**7)', "KeyError: 'xxx"),
    ],
    ids=["surrogate", "unprintable", "huge"],
)
def test_any_error_of_own_code_ends_the_job_with_a_readable_message(up, tmp_path, action, message):
    job = run(up.client, doing(action, tmp_path))
    assert (job["state"], job["attempt"], job["error"]["kind"]) == ("failed", 1, "user_code")
    assert job["error"]["message"].startswith(message)
    assert len(job["error"]["message"]) <= 2000


def test_own_code_can_fork_use_pools_and_find_its_compiler(up, tmp_path):
    action = """
        for _ in range(5):
            with multiprocessing.Pool(2) as pool:
                assert pool.map(abs, [-1, -2]) == [1, 2]
                pool.map_async(time.sleep, [600, 600], 1)
        if not (child := os.fork()):
            sys.exit(3)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        print(*map(os.environ.get, ["CXX", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"]))
    """
    job = succeed(up.client, up.client.submit(doing(action, tmp_path))["id"], 60)
    assert "/opt/c++ /t /i" in [each["line"] for each in up.client.logs(job["id"])]


def test_a_step_that_never_returns_is_killed_at_the_time_limit(up, tmp_path):
    job = run(up.client, doing("time.sleep(600)", tmp_path, time_limit_seconds=3))
    assert (job["state"], job["attempt"], job["error"]["kind"]) == ("failed", 1, "time_limit")
    assert up.client.checkpoints(job["id"])[-1]["step"] == 4


def test_a_step_that_never_returns_gives_way_to_an_urgent_job_and_goes_on_from_its_checkpoint(up, neighbour, tmp_path):
    client, stuck = up.client, tmp_path / "stuck"
    until(lambda: neighbour.jobs()[0]["state"] == "succeeded")  # or it would be preempted too
    action = f"if not os.path.exists({str(stuck)!r}): pathlib.Path({str(stuck)!r}).touch(); time.sleep(600)"
    job_id = client.submit(doing(action, tmp_path))["id"]
    until(stuck.exists)
    succeed(client, client.submit(WINE | {"priority": 1, "resources": {"devices": 3}})["id"], 60)
    succeed(client, job_id)
    assert [each["first_step"] for each in client.attempts(job_id)] == [0, 4]
    assert "killed" in kinds(client, job_id)


@contextlib.contextmanager
def peak_bytes(folder):
    peak, done = [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            with contextlib.suppress(FileNotFoundError):
                peak[0] = max(peak[0], sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()))

    (thread := threading.Thread(target=watch)).start()
    yield peak
    done.set()
    thread.join()


@pytest.mark.parametrize(("keep_last", "state"), [(1, "succeeded"), (1000, "paused")])
def test_a_checkpoint_at_every_step_passes_the_quota_by_three_checkpoints_at_most(up, tmp_path, keep_last, state):
    quota = 2_000_000
    client = new_user(up, f"saver{keep_last}", stored_bytes=quota)
    epochs = 10 if state == "succeeded" else 10_000
    spec = doing("pass", tmp_path, width=2000, epochs=epochs, checkpoint={"every_steps": 1, "keep_last": keep_last})
    job_id = client.submit(spec)["id"]
    with peak_bytes(up.home / "objects/jobs" / job_id) as peak:
        assert client.wait(job_id, 120)["state"] == state
    size = client.checkpoints(job_id)[-1]["size"]
    print(f"peak {peak[0]:,} bytes, with checkpoints of {size:,}")
    assert size < peak[0] <= quota + 3 * size


def test_a_flood_of_prints_counts_toward_the_quota_and_stops_short_of_it(up, tmp_path):
    client = new_user(up, "printer", stored_bytes=1_000_000)
    job = run(client, doing('for _ in range(20_000): print("x" * 3000)', tmp_path))
    *lines, notice = (each["line"] for each in client.logs(job["id"]))
    assert job["state"] == "succeeded"
    assert "quota" in notice
    used = up.http.get("/v1/users/printer").json()["usage"]["stored_bytes"]
    assert 400_000 < sum(map(len, lines)) < used < 1_000_000


@pytest.mark.parametrize(
    "error",
    [
        'RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")',
        'torch.AcceleratorError("CUDA error: out of memory")',
    ],
)
def test_each_of_cudas_words_for_out_of_memory_is_known(up, tmp_path, error):
    job = run(up.client, doing(f"raise {error}", tmp_path))
    assert job["error"]["kind"] == "out_of_memory"
    assert "chunk_size below 32" in job["error"]["message"]


def faulty_devices(service):
    return service.client.workers()[0]["faulty_devices"]


def failing(times, error, tmp_path):
    count = tmp_path / "count"
    count.write_text("")
    action = f"""
        if len((count := pathlib.Path({str(count)!r})).read_text()) < {times}:
            count.write_text(count.read_text() + "x")
            raise torch.AcceleratorError({error!r})
    """
    return doing(action, tmp_path, batch_size=8, checkpoint={})  # no checkpoint comes before the fault


def test_a_busy_device_costs_no_retry_and_returns_once_it_passes_a_test(up, tmp_path):
    spec = failing(3, "CUDA error: CUDA-capable device(s) is/are busy or unavailable", tmp_path)
    job_id = succeed(up.client, up.client.submit(spec)["id"])["id"]
    assert [each["outcome"] for each in up.client.attempts(job_id)] == ["device_fault"] * 3 + ["finished"]
    until(lambda: not faulty_devices(up))


def test_an_ecc_error_moves_the_job_and_keeps_the_device_out_of_service(shared, tmp_path):
    """Last in this file, as the worker has one device fewer after it."""
    client = shared.client
    spec = failing(1, "CUDA error: uncorrectable ECC error encountered\nSearch for cudaErrorECCUncorrectable", tmp_path)
    job_id = succeed(client, client.submit(spec)["id"])["id"]
    assert "device 0 failed, and is out of service" in story(client, job_id)
    waiting = client.submit(WINE | {"resources": {"devices": 3}})["id"]
    assert until(lambda: client.job(waiting)["reason"]) == "needs 3 devices; the cluster has 2 (1 out of service)"
    assert faulty_devices(shared) == {"0": "AcceleratorError: CUDA error: uncorrectable ECC error encountered"}
    assert client.workers()[0]["free_devices"] == 2
