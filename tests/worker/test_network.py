"""What a network of a job's own reaches, among the mocks of a `Site`."""

import ast
import signal
import subprocess
import sys

import psutil
import pytest

from paceline.errors import PacelineError
from paceline.settings import Settings
from paceline_worker.runtime import policy
from paceline_worker.runtime.policy import CodePolicy
from tests.harness.compose import program
from tests.harness.network import LINK_LOCAL, NEIGHBOUR, OUTSIDE, OWN, PORT, PROBE, SECOND, STUB, Site, asking
from tests.harness.processes import clean_environment, is_alive, until

EVERYWHERE = {"127.0.0.1", "127.0.0.9", "0.0.0.0", OWN, SECOND, LINK_LOCAL, NEIGHBOUR, OUTSIDE, "@mock"}
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


@pytest.fixture
def site():
    """The test runs on its machine."""
    with Site() as site, site.machine():
        yield site


@pytest.fixture
def sandboxed(site, tmp_path):
    """Makes a worker's policy."""
    program("bwrap")
    return lambda **more: CodePolicy(Settings(home=tmp_path, allow_user_code="sandboxed", **more))


def value_in(runtime, expression):
    process = runtime.spawn([sys.executable, "-c", f"{PROBE}\nprint({expression})"], {}, **PIPES)
    return ast.literal_eval(process.communicate()[0])


def reached(runtime, addresses=EVERYWHERE, **options):
    return set(value_in(runtime, f"[each for each in {addresses} if reaches(each, **{options})]"))


def test_a_job_on_one_worker_dials_out_and_reaches_no_worker_and_no_link_local_address(site, sandboxed):
    runtime = sandboxed().runtime(neighbours=[NEIGHBOUR])
    assert reached(runtime) == {OUTSIDE}
    reached(runtime, EVERYWHERE - {"@mock"}, device="eth0", seconds=0.3)  # then some get no answer at all
    assert site.dialled == {OUTSIDE}
    assert reached(sandboxed().runtime(workers=2)) == EVERYWHERE
    assert reached(sandboxed(sandbox_network="host").runtime()) == EVERYWHERE


def test_an_operator_closes_networks_and_opens_single_servers(sandboxed):
    servers = f"localhost:{PORT}, {SECOND}:{PORT + 1}, {NEIGHBOUR}:{PORT}, {OUTSIDE}:1"
    runtime = sandboxed(sandbox_closed="10.78.0.0/16", sandbox_open=servers).runtime()
    addresses = {"127.0.0.1", SECOND, NEIGHBOUR, OUTSIDE}
    assert reached(runtime, addresses) == {"127.0.0.1", NEIGHBOUR}
    assert reached(runtime, addresses, port=PORT + 1) == {SECOND}


@pytest.mark.parametrize("name", ["OPEN", "CLOSED", "NETWORK"])
@pytest.mark.parametrize("value", ["3128", "http://proxy:3128", "proxy:70000", "10.0.0.0/33"])
def test_a_setting_that_cannot_be_read_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"PACELINE_SANDBOX_{name}", value)
    with pytest.raises(PacelineError, match=f"PACELINE_SANDBOX_{name}"):
        Settings.load()


@pytest.mark.parametrize(("server", "closed"), [(STUB, ""), (OUTSIDE, ""), (OUTSIDE, "10.0.0.0/8")])
def test_names_resolve_wherever_the_hosts_name_server_is(sandboxed, tmp_path, server, closed):
    source = """if True:
        import sys
        from paceline.settings import Settings
        from paceline_worker.runtime.policy import CodePolicy
        lookup = "import socket; print(socket.gethostbyname_ex('mirror'))"
        sys.exit(CodePolicy(Settings()).runtime().spawn([sys.executable, "-c", lookup], {}).wait())
    """
    settings = clean_environment(PACELINE_ALLOW_USER_CODE="sandboxed", PACELINE_SANDBOX_CLOSED=closed)
    said = subprocess.check_output([*asking(server, tmp_path), sys.executable, "-c", source], env=settings, text=True)
    assert ast.literal_eval(said) == ("mirror.test", [], [OUTSIDE])


def test_two_jobs_listen_on_one_port_and_neither_reaches_the_other(sandboxed):
    listening = "s = socket.create_server(('0.0.0.0', 29500)); print(flush=True); s.accept()[0].send(b'mock'); input()"
    runtime = sandboxed().runtime()
    jobs = [runtime.spawn([sys.executable, "-c", f"import socket; {listening}"], {}, **PIPES) for _ in range(2)]
    assert [each.stdout.readline() for each in jobs] == ["\n", "\n"]
    assert reached(runtime, {"127.0.0.1", OWN, "192.0.0.2"}, port=29500) == set()
    for each in jobs:
        each.kill()
        each.communicate()


def test_a_job_cannot_change_its_routes(sandboxed):
    flushing = f"__import__('subprocess').call([{program('ip')!r}, 'route', 'flush', 'table', 'local'])"
    network_alone = sandboxed().runtime().model_copy(update={"sandbox": None})
    assert value_in(network_alone, f"({flushing} != 0, reaches({OWN!r}))") == (True, False)


def test_pasta_outlives_a_sigterm_to_every_process_but_not_its_job(sandboxed):
    source = f"{PROBE}\nprint(flush=True); input(); print(reaches({OUTSIDE!r}), flush=True); input()"
    job = sandboxed().runtime().spawn([sys.executable, "-c", source], {}, bufsize=1, **PIPES)
    job.stdout.readline()
    (pasta,) = (each for each in psutil.Process(job.pid).children() if "--no-map-gw" in each.cmdline())
    pasta.send_signal(signal.SIGTERM)
    job.stdin.write("\n")
    assert job.stdout.readline() == "True\n"
    job.kill()
    job.communicate()
    until(lambda: not is_alive(pasta))


def test_a_worker_that_cannot_give_a_network_runs_no_own_code_unless_its_operator_says_so(
    sandboxed, tmp_path, monkeypatch
):
    assert sandboxed().refusal(workers=2) is None
    assert "max_workers" in sandboxed(sandbox_network="own").refusal(workers=2)
    (tmp_path / "pasta").write_text("#!/bin/sh\necho 'No tap device' >&2; exit 1")
    (tmp_path / "pasta").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert "No tap device" in sandboxed().refusal(workers=1)
    monkeypatch.setattr(policy, "TUN", str(tmp_path / "tun"))
    assert "cannot open" in sandboxed().refusal(workers=1)
    assert sandboxed(sandbox_network="host").refusal(workers=1) is None
