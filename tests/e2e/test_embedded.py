"""A job's whole life on `paceline up`, over REST, and each way in which one fails."""

import hashlib
import io
import stat
import tarfile

import numpy as np
import psutil
import pytest

from tests.e2e.specs import WINE, digits, kinds, story
from tests.harness.folders import names_now
from tests.harness.processes import until
from tests.harness.results import result_of, succeed, train
from tests.harness.scripts import Script
from tests.harness.services import paceline, ranks_of


def test_a_job_posted_as_yaml_succeeds_with_its_metrics_and_its_checkpoint_in_place(service):
    spec = "trainer: {kind: supervised}\ndata: {train: 'builtin:wine'}\nepochs: 4\noptimizer: {lr: 1e-2}\n"
    posted = service.http.post("/v1/jobs", content=spec, headers={"Content-Type": "application/yaml"})
    assert posted.status_code == 201
    url = posted.headers["Location"]

    job = service.http.get(url, params={"wait": 60}).json()

    assert (job["state"], job["attempt"], job["ranks"], job["error"]) == ("succeeded", 1, 1, None)
    assert (job["progress"]["epoch"], job["progress"]["step"], job["progress"]["total_steps"]) == (4, 8, 8)
    assert job["created_at"] <= job["started_at"] <= job["finished_at"]
    epochs = service.http.get(f"{url}/metrics").json()["items"]
    assert [(each["epoch"], each["step"]) for each in epochs] == [(1, 2), (2, 4), (3, 6), (4, 8)]
    assert job["metrics"] == epochs[-1]["values"]
    assert job["metrics"]["val/accuracy"] > 0.9
    best = service.http.get(f"{url}/checkpoints/best").json()
    assert best["epoch"] == min(epochs, key=lambda each: each["values"]["val/loss"])["epoch"]
    with tarfile.open(fileobj=io.BytesIO(service.http.get(f"{url}/checkpoints/best/archive").content)) as archive:
        hashes = {each.name: hashlib.sha256(archive.extractfile(each).read()).hexdigest() for each in archive}
    assert hashes == {name: file["sha256"] for name, file in best["files"].items()}
    assert any("epoch 4, step 8" in each["line"] for each in service.http.get(f"{url}/logs").json()["items"])


def test_celery_delivers_the_job_and_the_heartbeat_is_only_a_fallback(client):
    assert any("message_lost" not in kinds(client, train(client, WINE)["id"]) for _ in range(3))


def test_auto_is_written_back_and_posting_that_spec_gives_the_same_model(client):
    submitted = client.submit({"trainer": "supervised", "data": "builtin:digits", "epochs": 1})
    assert submitted["spec"]["precision"] == submitted["spec"]["trainer"]["task"] == "auto"
    resolved = succeed(client, submitted["id"])["spec"]
    assert "auto" not in str(resolved)
    assert result_of(client, train(client, resolved)["id"]) == result_of(client, submitted["id"])


def test_retention_keeps_the_last_and_the_best_and_frees_the_rest(service, client):
    # The loss falls, so its maximum is in the first epoch.
    spec = digits(checkpoint={"every_steps": 10, "keep_last": 2}, best={"metric": "val/loss", "mode": "max"})
    job = train(client, spec)
    assert [(each["step"], each["best"]) for each in client.checkpoints(job["id"])] == [
        (68, True),
        (200, False),
        (204, False),
    ]
    objects = service.home / "objects" / "jobs" / job["id"]
    until(lambda: {name.split("-")[1] for name in names_now(objects, "*/*")} == {"68", "200", "204"}, 10)
    client.delete(job["id"])
    until(lambda: not objects.exists(), 10)


def test_two_jobs_share_a_worker_and_a_third_waits_and_says_why(client, tmp_path):
    scripts = [Script(tmp_path, action="hold", at=1) for _ in range(2)]
    first, second, third = (client.submit(WINE | {"name": name})["id"] for name in [s.name for s in scripts] + ["c"])
    for script in scripts:
        script.await_hold()
    (worker,) = client.workers()
    assert sorted(job["devices"] for job in worker["jobs"]) == [[0], [1]]
    until(lambda: client.job(third)["reason"] == "waiting for 1 device to come free")
    scripts[0].release()
    for job_id in (first, third):
        succeed(client, job_id)
    assert client.job(second)["state"] == "running"


@pytest.mark.parametrize(
    ("resources", "reason"),
    [
        ({"devices": 4}, "needs 4 devices; the cluster has 2"),
        ({"accelerator": "cuda"}, "needs 1 cuda device; the cluster has 0"),
    ],
)
def test_a_job_that_cannot_fit_waits_and_holds_up_no_other(client, resources, reason):
    large = client.submit(WINE | {"resources": resources, "priority": 9})["id"]
    train(client, WINE)
    job = client.job(large)
    assert (job["state"], job["attempt"], job["reason"]) == ("queued", 0, reason)


def failure_of(client, spec):
    job = client.wait(client.submit(spec)["id"], 90)
    assert job["state"] == "failed"
    return job, job["error"]["kind"], job["error"]["message"]


def test_a_file_that_cannot_be_decoded_fails_the_job_as_data(client, tmp_path):
    (tmp_path / "broken.npz").write_bytes(b"PK\x03\x04 and nothing more")
    spec = WINE | {"data": {"train": tmp_path / "broken.npz"}, "resources": {"devices": 2}}
    job, kind, message = failure_of(client, spec)
    assert (kind, job["attempt"]) == ("data", 1)
    assert message.startswith("broken.npz cannot be read")


def test_a_loss_that_goes_nan_fails_the_job_as_diverged(client):
    job, kind, message = failure_of(client, digits(2, optimizer={"name": "SGD", "lr": 1e12}))
    assert (kind, job["attempt"]) == ("diverged", 1)
    assert "at step" in message


def test_an_exception_on_one_rank_fails_the_job_with_its_traceback_in_the_logs(client, tmp_path):
    job, kind, message = failure_of(client, digits(2, name=Script(tmp_path, action="raise", at=3, rank=1).name))
    assert (kind, message, job["attempt"]) == ("internal", "ZeroDivisionError: the script's own fault", 1)
    lines = [each["line"] for each in client.logs(job["id"]) if each["rank"] == 1]
    assert "Traceback (most recent call last):" in lines
    assert lines[-1] == message


def test_an_optimizer_argument_that_only_torch_can_refuse_fails_at_once(client):
    job, _, message = failure_of(client, WINE | {"optimizer": {"name": "Rprop", "args": {"etas": [2, 3]}}})
    assert job["attempt"] == 1
    assert "Rprop" in message
    assert "eta" in message


@pytest.mark.parametrize(("action", "attempts"), [("die", 3), ("allocate", 1)])
def test_a_rank_that_runs_out_of_memory_each_time_ends_with_advice(client, tmp_path, action, attempts):
    job, kind, message = failure_of(client, digits(2, name=Script(tmp_path, action=action, at=3, rank=1).name))
    assert (kind, job["attempt"]) == ("out_of_memory", attempts)
    assert "chunk_size below 9" in message
    assert ("Trying again in 3 s" in story(client, job["id"])) == (attempts == 3)


def test_ranks_never_see_the_workers_secrets(cluster, tmp_path):
    script = Script(tmp_path, action="hold", at=1)
    job_id = cluster.client.submit(WINE | {"name": script.name})["id"]
    rank = psutil.Process(script.await_hold())
    worker = cluster.workers[cluster.client.job(job_id)["workers"][0]]
    assert ranks_of(worker) == [rank]
    seen = f"{rank.environ()} {[path.read_text() for path in cluster.folder.rglob('rank-*.json')]}"
    logs = "".join(path.read_text() for path in cluster.folder.glob("*.log"))
    assert cluster.compose.secrets["S3_SECRET"] in str(psutil.Process(worker.popen.pid).environ())
    for secret in cluster.compose.secrets.values():
        assert secret not in seen + logs
    assert not rank.net_connections()


def test_one_service_holds_a_home_and_its_token_is_private(service):
    second = paceline("up", "--port", 0, environment=service.environment, check=False)
    assert second.returncode == 1
    assert "another Paceline service is running" in second.stderr
    assert stat.S_IMODE((service.home / "token").stat().st_mode) == 0o600
    assert service.token not in service.process.log.read_text()


def test_uploaded_data_trains_on_two_ranks_through_postgresql_redis_and_s3(cluster, tmp_path):
    client = cluster.client
    x = np.random.default_rng(0).normal(size=(400, 4))
    np.savez(tmp_path / "signs.npz", x=x, y=np.where(x[:, 0] > 0, "plus", "minus"))
    client.upload(tmp_path / "signs.npz", "signs")
    spec = WINE | {"data": {"train": "signs"}, "epochs": 5, "batch_size": 32, "resources": {"devices": 2}}

    jobs = [train(client, spec) for _ in range(3)]

    assert jobs[0]["metrics"]["val/accuracy"] > 0.9
    assert (jobs[0]["ranks"], len(jobs[0]["workers"])) == (2, 1)
    assert any("message_lost" not in kinds(client, job["id"]) for job in jobs)
    assert client.download(jobs[0]["id"], tmp_path / "model")["best"]
