"""`forward`: Jupyter in a sandbox on a token worker, and what it does not reach."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from websockets.sync.client import connect

from tests.e2e.inside.visiting import ECHOING, command, echoed, running, shell, started, through_the_proxy
from tests.harness.processes import until


def answer_of_a_kernel(url, http, code):
    kernel = http.post("/api/kernels").raise_for_status().json()["id"]
    address = f"{url.replace('http', 'ws')}/api/kernels/{kernel}/channels?token=letmein"
    header = {"msg_id": "1", "msg_type": "execute_request", "session": "s", "username": "", "version": "5.3"}
    request = {"header": header, "parent_header": {}, "metadata": {}, "content": {"code": code, "silent": False}}
    with connect(address, proxy=None, open_timeout=120) as channels:
        channels.send(json.dumps(request | {"channel": "shell"}))
        while (message := json.loads(channels.recv(120)))["msg_type"] not in ("stream", "error"):
            pass
    return message["content"]


@pytest.mark.slow
def test_a_jupyter_kernel_that_exec_has_started_answers_through_forward(far):
    (job_id,) = started(far.client)
    jupyter = ["jupyter", "server", "--port", 8888, "--allow-root", "--IdentityProvider.token=letmein"]
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with (
        command(through_the_proxy(far), "forward", job_id, "0:8888", stdout=subprocess.PIPE, **quiet) as forward,
        httpx.Client(base_url=(url := forward.stdout.readline().strip()), trust_env=False, timeout=120) as http,
    ):
        with pytest.raises(httpx.TransportError):
            http.get("/api")
        assert "no process of the job's listens on port 8888" in forward.stderr.readline() + forward.stderr.readline()
        with command(through_the_proxy(far), "exec", job_id, "--", *jupyter, **quiet) as server:
            assert any("is running at" in line for line in server.stderr)
            http.headers["Authorization"] = "token letmein"
            answer = answer_of_a_kernel(url, http, "import os; print(6 * 7, os.environ['PACELINE_JOB'], end='')")
            assert answer == {"name": "stdout", "text": f"42 {job_id}"}
            for each in (server, forward):
                each.send_signal(signal.SIGINT)
            assert (server.wait(60), forward.wait(60)) == (130, 130)
    until(lambda: not running(far.worker, "ipykernel_launcher"), 20)
    assert 'admin forwarded port 8888 on the worker "far".' in [each["message"] for each in far.client.events(job_id)]


@pytest.mark.slow
def test_in_a_network_of_its_own_a_job_does_not_lead_on_to_the_workers_loopback(far):
    job_id, port, coordinator = started(far.client, source=ECHOING, env={"HOST": "0.0.0.0"})
    with far.client.forward(job_id, port) as forwarded, ThreadPoolExecutor(80) as threads:
        sent = [os.urandom(size * 500) for size in range(80)]
        assert list(threads.map(echoed, [forwarded.port] * 80, sent)) == [each + b"bye" for each in sent]
    dialling = f"python -c 'import socket; socket.create_connection((\"127.0.0.1\", {coordinator}))'"
    assert shell(far.client, job_id, dialling)[0] == 0  # pasta passes that port on
    with far.client.forward(job_id, coordinator, on_refusal=(refusals := []).append) as forwarded:
        assert echoed(forwarded.port, b"in") == b""
        assert until(refusals.copy) == [f"no process of the job's listens on port {coordinator}"]


def test_on_the_hosts_network_only_the_jobs_own_listeners_are_reached(client):
    job_id, port, _ = started(client, source=ECHOING, env={"HOST": "127.0.0.2"})
    _, neighbours, _ = started(client, source=ECHOING)
    with socket.create_server(("127.0.0.1", port)) as namesake, socket.create_server(("127.0.0.1", 0)) as other:
        with client.forward(job_id, port) as forwarded:
            assert echoed(forwarded.port, b"in") == b"inbye"
        for foreign in (other.getsockname()[1], neighbours):
            with client.forward(job_id, foreign, on_refusal=(refusals := []).append) as forwarded:
                assert echoed(forwarded.port, b"in") == b""
                assert until(refusals.copy) == [f"no process of the job's listens on port {foreign}"]
        for server in (namesake, other):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                server.accept()
