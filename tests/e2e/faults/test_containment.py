"""Whatever one user runs or uploads, it ends, frees its devices, and leaves another user's job its usual bits."""

import contextlib
import hashlib
import io
import json
import os
import resource
import tarfile
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest

from paceline.client import ApiError, Client
from tests.e2e.specs import WINE, digits, kinds, story, undisturbed
from tests.harness.bad_files import false_parquet, shared_string_workbook
from tests.harness.processes import until
from tests.harness.results import result_of, succeed, train
from tests.harness.scripts import Script
from tests.harness.services import HOOKS, Embedded, assert_nothing_is_left, http_client
from tests.harness.stalling import stalled_upload
from tests.trainers.jobs import written

pytestmark = pytest.mark.slow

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
    settings |= {"TMPDIR": tmp_path_factory.mktemp("spool"), "PACELINE_DATA_ROOTS": tmp_path_factory.getbasetemp()}
    service = Embedded(tmp_path_factory.mktemp("contained"), "--devices", 3, "--accelerator", "cpu", **settings)
    service.process.options["preexec_fn"] = lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP,) * 2)
    with service:
        yield service


def new_user(service, name, connect=Client, **limits):
    return connect(service.url, service.client.create_user(name, **limits)["token"])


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
    lines = [each["line"] for each in client.logs(job["id"])]
    (notice,) = (line for line in lines if line.startswith("Lines are dropped here"))
    assert job["state"] == "succeeded"
    assert ("quota" in notice, lines[-1].startswith("epoch 2")) == (True, True)
    used = up.http.get("/v1/users/printer").json()["usage"]["stored_bytes"]
    assert 400_000 < sum(map(len, lines)) < used < 1_000_000


def upload(http, file, content, name="data"):
    return http.post("/v1/datasets", data={"name": name}, files={"file": (file, content)})


def spooled_bytes(service):
    """Temporary files have no names, so they are found by their descriptors."""
    folder, total = service.environment["TMPDIR"], 0
    for descriptor in Path(f"/proc/{service.process.popen.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            total += descriptor.stat().st_size if str(descriptor.readlink()).startswith(folder) else 0
    return total


def test_uploads_that_swell_or_stall_stay_within_the_quota(up):
    quota = 5_000_000
    with new_user(up, "uploader", http_client, stored_bytes=quota) as http, contextlib.ExitStack() as stack:
        refused = upload(http, "t.xlsx", shared_string_workbook(20_000, 10))  # 6 GB of text
        assert (refused.status_code, "its cells repeat" in refused.text) == (422, True)
        with peak_bytes(Path(up.environment["TMPDIR"])) as peak:
            assert "t.gz" in upload(http, "t.gz", false_parquet(500)).json()["problem"]
        assert peak[0] < quota
        for _ in range(60):
            stack.enter_context(stalled_upload(http, declared=2_000_000, sent=1_900_000))
        until(lambda: spooled_bytes(up) > 3_000_000)
        assert spooled_bytes(up) < http.get("/v1/me").json()["usage"]["stored_bytes"] <= quota


def test_odd_names_and_labels_work_or_are_refused_with_the_cause(up, tmp_path):
    for name in ("a/b", ".."):
        dataset = upload(up.http, "a.py", b"pass", name).json()
        assert [each["id"] for each in up.client.datasets(name)] == [dataset["id"]]
        up.client.delete_dataset(name)
    (tmp_path / "latin").mkdir()
    (tmp_path / "latin" / os.fsdecode(b"caf\xe9.png")).touch()
    with pytest.raises(ApiError, match="is not UTF-8; rename it"):
        up.client.register(str(tmp_path / "latin"), "latin")
    np.savez(tmp_path / "labels.npz", x=np.eye(20), y=["a", "b\udc80"] * 10)
    job = run(up.client, WINE | {"data": {"train": tmp_path / "labels.npz"}})
    assert (job["state"], job["error"]["kind"]) == ("failed", "data")
    assert "a lone surrogate, in row 1" in job["error"]["message"]


@pytest.mark.thorough
def test_a_table_of_the_most_columns_that_are_allowed_trains(up, tmp_path):
    rows = np.random.default_rng(0).integers(2, size=(20, 10_000))
    header = ",".join([*map("c{}".format, range(9_999)), "label"])
    np.savetxt(tmp_path / "wide.csv", rows, "%d", ",", header=header, comments="")
    train(up.client, WINE | {"data": {"train": tmp_path / "wide.csv", "target": "label"}})


def test_a_prefix_that_cannot_be_deleted_holds_up_no_other_garbage(up, tmp_path):
    stuck, other = (up.home / "objects/datasets" / upload(up.http, "a.py", b"pass").json()["id"] for _ in range(2))
    stuck.symlink_to(stuck.rename(tmp_path / "elsewhere"))  # which even root cannot remove as a folder
    for folder in (stuck, other):
        up.client.delete_dataset(folder.name)
    until(lambda: not other.exists())
    assert stuck.exists()
    stuck.unlink()


def test_a_slow_download_of_a_running_jobs_checkpoint_arrives_whole(up, tmp_path):
    spec = doing("pass", tmp_path, width=100_000, epochs=1000, checkpoint={"every_steps": 1, "keep_last": 1})
    job_id = up.client.submit(spec)["id"]
    until(lambda: up.client.checkpoints(job_id))
    with up.http.stream("GET", f"/v1/jobs/{job_id}/checkpoints/latest/archive") as response:
        blocks, held = response.iter_bytes(), response.headers["ETag"].strip('"')
        first = next(blocks)
        until(lambda: held not in [each["id"] for each in up.client.checkpoints(job_id)])
        up.client.wait(up.client.cancel(job_id)["id"])
        until(lambda: "paceline_garbage_prefixes 0" in up.http.get("/metrics").text)
        with tarfile.open(fileobj=io.BytesIO(first + b"".join(blocks))) as tar:
            files = {each.name: tar.extractfile(each).read() for each in tar}
    assert len(files["state.pt"]) > 10_000_000
    for name, file in json.loads(files["manifest.json"])["files"].items():
        assert hashlib.sha256(files[name]).hexdigest() == file["sha256"]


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


@pytest.mark.thorough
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
