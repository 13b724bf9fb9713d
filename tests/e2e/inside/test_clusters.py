"""Workers that have the servers' addresses, and two APIs that take turns behind one address."""

import io
import os

from paceline import Client
from tests.e2e.commands import await_line
from tests.e2e.inside.visiting import ECHOING, echoed, shell, started
from tests.harness.proxy import Nginx
from tests.harness.services import http_client


def test_each_worker_of_a_job_is_reached_whichever_api_takes_a_request(cluster, tmp_path, monkeypatch):
    second = cluster.add_api()
    try:
        with Nginx(tmp_path, cluster.apis[0].url, second.url) as nginx:
            monkeypatch.setenv("SSL_CERT_FILE", str(nginx.authority))
            client = Client(nginx.url, cluster.token)
            job_id, *_ = started(client, source=ECHOING, resources={"devices": 4})
            await_line(client, job_id, "waiting", 2)
            names = client.job(job_id)["workers"]
            assert [(each["worker"], len(each["processes"])) for each in client.stacks(job_id)] == [
                (name, 1) for name in names
            ]
            nodes = [int(shell(client, job_id, "echo $NODE_RANK", worker=each)[1]) for each in (None, *names)]
            assert nodes == [0, 0, 1]
            data, out = os.urandom(2 << 20), io.BytesIO()
            assert (client.exec(job_id, ["cat"], stdin=data, stdout=out), out.getvalue() == data) == (0, True)
            lines = [each for each in client.logs(job_id) if each["line"].startswith("waiting")]
            ports = [int(each["line"].split()[1]) for each in sorted(lines, key=lambda each: each["rank"])]
            for port, answer in zip(ports, (b"", b"inbye"), strict=True):
                with client.forward(job_id, port, worker=names[1]) as forwarded:
                    assert echoed(forwarded.port, b"in") == answer
        for api in (cluster.apis[0], second):
            assert "/connections/{connection}/receive" in http_client(api.url, cluster.token).get("/metrics").text
    finally:
        cluster.apis.pop().kill()
