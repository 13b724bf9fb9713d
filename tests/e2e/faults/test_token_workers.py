"""Workers that have only an address and a token, as real processes."""

import hashlib
import io
import os
import signal
import time

import pytest

from paceline.plane.interface import Ticket, WorkerInfo
from paceline.plane.remote import RemotePlane, connect
from paceline.settings import Settings
from paceline.states import Outcome
from tests.api.acting import stored
from tests.e2e.specs import TOTAL, WINE, held_job, kinds, story, undisturbed
from tests.harness.processes import clean_environment, free_port, is_alive, until
from tests.harness.proxy import Nginx
from tests.harness.results import result_of, succeed, train
from tests.harness.services import HOOKS, Embedded, joined, paceline, ranks_of, token_worker

FAR = {"resources": {"require": {"site": "far"}}}
LEASE = 4
SNOOPING = """
for process in PROCESSES; do cat $process/environ $process/cmdline; done 2>/dev/null | tr '\\0' '\\n' > seen || true
env >> seen; echo "$KEY" | wc -c
"""


@pytest.mark.slow
def test_a_second_machine_behind_a_proxy_gets_the_same_bits_through_a_cut_a_restart_and_a_revocation(tmp_path):
    settings = {"PYTHONPATH": HOOKS, "PACELINE_LEASE_SECONDS": LEASE, "PACELINE_ALLOW_USER_CODE": True}
    with Embedded(tmp_path, "--devices", 1, **settings) as up, Nginx(tmp_path, up.url) as nginx:
        client = up.client
        token = client.create_worker_token("lab")["token"]
        own = {"PYTHONPATH": HOOKS, "SSL_CERT_FILE": nginx.authority, "PACELINE_RANK_ENV": "*_TOKEN"}
        worker = token_worker(nginx.url, token, tmp_path, "far", "--label", "site=far", **own)
        try:
            expected = undisturbed(client)
            assert joined(client, worker, "far")["token"] == "lab"

            # Only the processes that this test started, so that nothing of another's is read.
            client.set_secret("KEY", "sesame")
            family = " ".join(
                f"/proc/{each}" for each in (worker.popen.pid, "$$", *(p.pid for p in worker.descendants()))
            )
            script = train(client, {"command": SNOOPING.replace("PROCESSES", family), "secrets": ["KEY"], **FAR})
            client.download(script["id"], tmp_path / "snooped")
            seen = (tmp_path / "snooped" / "workdir" / "seen").read_text()
            assert ("PATH=" in seen, token in seen, client.logs(script["id"])[-1]["line"]) == (True, False, "7")
            assert ("PACELINE_WORKER_TOKEN=***" in seen) == (os.getuid() == 0)  # only root may look at all

            job, script = held_job(client, tmp_path, **FAR)
            nginx.process.signal_all(signal.SIGSTOP)
            script.release()
            until(lambda: len(script.steps()) == TOTAL)
            time.sleep(2 * LEASE)
            up.process.kill()
            nginx.process.signal_all(signal.SIGCONT)
            up.start()
            assert (succeed(client, job["id"])["attempt"], result_of(client, job["id"])) == (1, expected)
            assert "message_lost" not in kinds(client, job["id"])

            home = next(each["name"] for each in client.workers() if not each["token"])
            client.drain(home)
            job, script = held_job(client, tmp_path)
            ranks = ranks_of(worker)
            client.undrain(home)
            client.revoke_worker_token("lab")
            assert (worker.popen.wait(60), len(ranks), any(map(is_alive, ranks))) == (1, 1, False)
            assert (succeed(client, job["id"])["workers"], result_of(client, job["id"])) == ([home], expected)
            assert 'the worker "far" had its token revoked' in story(client, job["id"])
            logs = worker.log.read_text() + up.process.log.read_text()
            assert ("the worker token is wrong, or was revoked" in logs, token in logs) == (True, False)
        finally:
            worker.kill()


def test_a_worker_with_a_wrong_address_says_so_and_exits(tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    environment = clean_environment(PACELINE_HOME=tmp_path, PACELINE_URL=url, PACELINE_WORKER_TOKEN="plw_x")
    done = paceline("worker", environment=environment, check=False)
    assert (done.returncode, f"no answer from {url}" in done.stderr, "Traceback" in done.stderr) == (1, True, False)


@pytest.mark.parametrize("reaches_s3", [True, False])
def test_objects_go_by_presigned_url_or_else_through_the_api_and_every_reader_gets_them_whole(
    cluster, reaches_s3, monkeypatch, tmp_path
):
    client, name, data = cluster.client, f"links-{reaches_s3}", os.urandom((17 << 20) + 3)
    for each in [each for each in os.environ if each.lower().endswith("_proxy")]:
        monkeypatch.delenv(each)
    if not reaches_s3:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    api = connect(Settings(url=client.url, worker_token=client.create_worker_token(name)["token"]))
    plane, info = RemotePlane(api), WorkerInfo(f"worker-{name}", name, "cpu", 1, "p", 1, 5, labels={"site": "far"})
    called, opened = set(), api.open
    monkeypatch.setattr(api, "open", lambda method, path, **more: called.add(path) or opened(method, path, **more))
    quickly = plane._quickly
    monkeypatch.setattr(plane, "_quickly", lambda name, body: called.add(f"/plane/{name}") or quickly(name, body))
    try:
        plane.register(info)
        job_id = client.submit(WINE | FAR)["id"]
        plane.claim(ticket := Ticket.new(info.id, *until(lambda: plane.heartbeat(info, False))[0][:2]))
        key = plane.write(ticket, "save", 0, io.BytesIO(data))
        file = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "key": key}
        plane.report(ticket, 1, [stored(1, {"weights": file}, 1)])
        assert plane.read(ticket, None, key, 15 << 20, len(data) - 1) == data[15 << 20 : -1]
        assert plane.link(ticket, None, key, None, "datasets/another") is None
        plane.end(ticket, Outcome.FINISHED, None, None)
    finally:
        client.revoke_worker_token(name)
        api.close()
        monkeypatch.delenv("HTTP_PROXY", raising=False)
    assert called & {"/plane/write_piece", "/plane/read"} == (
        set() if reaches_s3 else {"/plane/write_piece", "/plane/read"}
    )
    client.download(job_id, tmp_path / "model", "latest")
    assert (tmp_path / "model" / "weights").read_bytes() == data
    assert len(cluster.objects(f"jobs/{job_id}")) == 2
    client.delete(job_id)
    until(lambda: not cluster.objects(f"jobs/{job_id}"))
