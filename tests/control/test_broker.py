"""Redis over TLS, and Celery beside another program's settings."""

from contextlib import suppress
from urllib.parse import quote

import pytest
import redis
from kombu import pools
from kombu.exceptions import OperationalError

from paceline.errors import PacelineError
from paceline_control.broker import Broker
from tests.harness.compose import program
from tests.harness.processes import Process, clean_environment, free_port
from tests.harness.proxy import certify


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A Redis with a plain port, and a TLS port whose certificate is from a private CA and names only 127.0.0.1."""
    (folder := tmp_path_factory.mktemp("tls") / "a folder").mkdir()
    for name in ("ours", "another"):
        certify(folder, name, "-addext", "keyUsage=keyCertSign")
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    certify(folder, "redis", "-CA", "ours.pem", "-CAkey", "ours.key", *leaf)
    plain, tls = free_port(), free_port()
    command = [program("redis-server"), "--bind", "127.0.0.1", "--save", "", "--port", plain, "--tls-port", tls]
    command += ["--tls-cert-file", "redis.pem", "--tls-key-file", "redis.key", "--tls-auth-clients", "no"]
    process = Process([*command, "--requirepass", "p@ss"], clean_environment(), folder / "redis.log").start()
    process.places = {"plain": plain, "tls": tls, "folder": quote(str(folder))}
    process.database = lambda number: redis.Redis("127.0.0.1", plain, number, "p@ss")

    def answers():
        with suppress(redis.ConnectionError):
            return process.database(0).ping()

    try:
        process.await_(answers)
        yield process
    finally:
        process.kill()


@pytest.fixture(autouse=True)
def no_earlier_connections():
    """kombu shares a process's connections between URLs that differ only in their TLS options."""
    pools.reset()


def patient_broker(url):
    """On a busy machine, a TLS handshake can take longer than the second after which the service does without."""
    broker = Broker(url)
    broker.app.conf.broker_transport_options |= {"socket_connect_timeout": 60, "socket_timeout": 60}
    return broker


def waiting(server, worker, number=0):
    return server.database(number).llen(f"paceline.worker.{worker}")


@pytest.mark.parametrize(
    "address",
    [
        "127.0.0.1:{tls}/0?ssl_ca_certs={folder}/ours.pem",
        "localhost:{tls}/0?ssl_ca_certs={folder}/ours.pem&ssl_check_hostname=false",
        "localhost:{tls}/0?ssl_cert_reqs=none",
        "localhost:{tls}/0?ssl_cert_reqs=CERT_NONE",
    ],
)
def test_a_message_goes_over_tls_to_a_server_that_the_url_trusts(server, address):
    before = waiting(server, "trusted")
    assert patient_broker(f"rediss://:p%40ss@{address.format(**server.places)}").deliver("trusted", "job-1", 1)
    assert waiting(server, "trusted") == before + 1


@pytest.mark.parametrize(
    ("address", "why"),
    [
        ("127.0.0.1:{tls}/0", "certificate verify failed"),
        ("127.0.0.1:{tls}/0?ssl_ca_certs={folder}/another.pem", "certificate verify failed"),
        ("localhost:{tls}/0?ssl_ca_certs={folder}/ours.pem", "Hostname mismatch"),
        ("localhost:{tls}/0?ssl_ca_certs={folder}/ours.pem&ssl_cert_reqs=required", "Hostname mismatch"),
        ("127.0.0.1:{tls}/0;rediss://:p%40ss@127.0.0.1:{tls}/0", "certificate verify failed"),
    ],
)
def test_an_unknown_issuer_or_another_hosts_certificate_is_refused(server, address, why, caplog):
    broker = patient_broker(f"rediss://:p%40ss@{address.format(**server.places)}")
    with pytest.raises(OperationalError, match=why):
        broker.check()
    assert not broker.deliver("refused", "job-1", 1)
    assert why in caplog.text
    assert not waiting(server, "refused")


def test_a_misspelt_level_of_checking_does_not_turn_the_checks_off():
    with pytest.raises(PacelineError, match="ssl_cert_reqs must be required"):
        Broker("rediss://127.0.0.1:1/0?ssl_cert_reqs=require")


@pytest.mark.parametrize(
    "name", ["BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND", "CONFIG_MODULE", "LOADER"]
)
def test_another_programs_celery_variable_changes_nothing(server, name, monkeypatch):
    url = "redis://:p%40ss@127.0.0.1:{plain}".format(**server.places)
    monkeypatch.setenv(f"CELERY_{name}", f"{url}/1" if name.endswith("URL") else "their_project.settings")
    broker = patient_broker(f"{url}/0")
    assert broker.deliver(name, "job-1", 1)
    assert (waiting(server, name), waiting(server, name, 1)) == (1, 0)
    with broker.app.connection_for_read() as connection, connection.SimpleQueue(f"paceline.worker.{name}") as queue:
        assert queue.get(timeout=10).payload[0] == ["job-1", 1]
