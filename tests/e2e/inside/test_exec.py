"""`exec`, on a token worker with the sandbox, and on the worker of `paceline up` with none."""

import hashlib
import io
import json
import os
import signal
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from paceline import Client
from paceline.client import ApiError
from paceline.errors import PacelineError
from tests.e2e.commands import folder_of, paused
from tests.e2e.inside.visiting import ECHOING, Screen, command, echoed, running, shell, started, through_the_proxy
from tests.e2e.specs import WINE, held_job
from tests.harness import images
from tests.harness.images import MadeImage
from tests.harness.processes import until

NAMESPACES = "readlink /proc/self/ns/mnt /proc/self/ns/net /proc/self/ns/pid /proc/self/ns/user"


def is_cut_off(client, job_id, line):
    """One signal ends the command and its attempt, and either may be reported first."""
    try:
        return shell(client, job_id, line)[0] - 128 in (signal.SIGKILL, signal.SIGTERM)
    except PacelineError as error:
        return "ended" in str(error)


@pytest.mark.slow
def test_a_command_has_the_jobs_folder_variables_and_sandbox_and_leaves_nothing_behind(far, tmp_path):
    client, line = far.client, f"{NAMESPACES} > spaces; echo waiting; sleep 600"
    client.set_secret("KEY", "sesame")
    spec = {"command": line, "code": folder_of({"own.txt": "code\n"}, tmp_path), "secrets": ["KEY"], "env": {"A": "b"}}
    (job_id,) = started(client, spec)
    looking = f"cat own.txt; echo $A $KEY $PACELINE_JOB; {NAMESPACES} | cmp - spaces; ls {far.home} >&2; exit 7"
    status, out, errors = shell(client, job_id, looking)
    assert (status, out, "No such file" in errors) == (7, f"code\nb sesame {job_id}\n", True)
    assert shell(client, job_id, "ls /proc/self/fd; kill -TERM $$")[:2] == (128 + signal.SIGTERM, "0\n1\n2\n3\n")
    assert client.exec(job_id, ["no-such-program"], stderr=(said := io.BytesIO())) == 127
    assert said.getvalue() == b"no-such-program: command not found\n"
    assert shell(client, job_id, "setsid sleep 601 & sleep 601 & sleep 0.1")[0] == 0
    assert running(far.worker, "601") == []

    data = os.urandom(3 << 20)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with command(through_the_proxy(far), "exec", job_id, "--", "sh", "-c", "tee a; sha256sum <a >&2", **pipes) as copy:
        assert copy.communicate(data, 120) == (data, f"{hashlib.sha256(data).hexdigest()}  -\n".encode())
    with command(through_the_proxy(far), "exec", job_id, "--", "sh", "-c", "setsid sleep 602 & yes", **pipes) as flood:
        until(lambda: running(far.worker, "602"))
        flood.terminate()
        until(lambda: not running(far.worker, "602") and not running(far.worker, "yes"), 20)

    uses = [each["message"] for each in client.events(job_id) if each["kind"] == "exec"]
    assert uses == ['admin ran a command on the worker "far".'] * 6
    assert "sesame" not in json.dumps([client.events(job_id), client.logs(job_id)])
    assert "/connections/{connection}/send" not in far.process.log.read_text()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(is_cut_off, client, job_id, "sleep 603")
        until(lambda: running(far.worker, "603"))
        paused(client, job_id)
        assert (waiting.result(60), running(far.worker, "603")) == (True, [])
    with pytest.raises(ApiError, match="is paused, and so has no processes"):
        shell(client, job_id, "true")


@pytest.mark.slow
def test_a_shell_has_a_terminal_that_follows_the_users_size_and_takes_ctrl_c(far):
    (job_id,) = started(far.client)
    with closing(Screen(31, 97)) as screen, command(through_the_proxy(far), "exec", job_id, **screen.streams) as user:
        before = termios.tcgetattr(screen.slave)
        screen.type("echo $TERM $(stty size) $(tty)\n")
        screen.await_("vt100 31 97 /dev/pts/0")
        screen.resize(40, 120)
        screen.type("until [ \"$(stty size)\" = '40 120' ]; do sleep 0.1; done; sleep 604\n")
        until(lambda: running(far.worker, "604"))
        screen.type("\x03")
        until(lambda: not running(far.worker, "604"))
        screen.type("echo status $?; exit 3\n")
        screen.await_("status 130")
        assert (user.wait(60), termios.tcgetattr(screen.slave)) == (3, before)
    assert far.client.job(job_id)["state"] == "running"


@pytest.mark.slow
def test_only_the_owner_gets_in_and_replacing_her_token_ends_her_connections(far):
    tokens = {name: far.client.create_user(name)["token"] for name in ("owner", "member", "stranger")}
    owner, member, stranger = (Client(far.url, each) for each in tokens.values())
    owner.create_project("visited")
    owner.add_member("visited", "member")
    job_id, port, _ = started(owner, source=ECHOING, project="visited")

    def refusals(client):
        statuses = []
        for way in (client.stacks, client.exec, lambda job_id: client.forward(job_id, port).__enter__()):
            with pytest.raises(ApiError) as refusal:
                way(job_id)
            statuses.append(refusal.value.status)
        return statuses

    assert (refusals(member), refusals(stranger), member.job(job_id)["state"]) == ([403] * 3, [404] * 3, "running")
    with ThreadPoolExecutor() as threads, owner.forward(job_id, port) as forwarded:
        waiting = threads.submit(shell, owner, job_id, "sleep 605")
        assert echoed(forwarded.port, b"in") == b"inbye"
        until(lambda: running(far.worker, "605"))
        far.client.replace_token("owner")
        assert isinstance(waiting.exception(20), ApiError)
        with pytest.raises(ApiError):
            forwarded.wait()
        until(lambda: not running(far.worker, "605"), 20)
    assert refusals(owner) == [401] * 3


@pytest.mark.slow
def test_a_command_runs_in_the_jobs_image_and_sees_what_the_job_wrote_there(far, tmp_path):
    images.require_tools()
    made = MadeImage(images.system("sh"), variables={"FROM": "the image"})
    (archive := tmp_path / "image.tar").write_bytes(made.as_docker_save())
    rights = (
        "while read name value; do case $name in Cap*|NoNewPrivs:) echo $name $value;; esac; done </proc/self/status"
    )
    line = f"{rights} > rights; echo written > /tmp/note; echo waiting; sleep 600"
    (job_id,) = started(far.client, {"image": archive, "command": line})
    looking = f'echo $FROM; cat /tmp/note; [ "$({rights})" = "$(cat rights)" ] && ls /usr/bin/env'
    status, out, errors = shell(far.client, job_id, looking)
    assert (status, out, "/usr/bin/env" in errors) == (2, "the image\nwritten\n", True), errors
    assert far.client.exec(job_id, stdin=b"exit 5") == 5  # it has no bash
    assert far.client.stacks(job_id)[0]["error"] == "none of the job's processes runs Python"


@pytest.mark.slow
def test_the_sandbox_lets_no_command_into_a_job_that_runs_outside_it(far):
    job_id = far.client.submit(WINE | {"epochs": 1_000_000, "compile": False})["id"]
    until(lambda: far.client.job(job_id)["progress"]["step"])
    with pytest.raises(PacelineError, match="runs outside the sandbox"):
        shell(far.client, job_id, "true")


def test_a_command_in_a_trainer_counts_against_its_limits(service, client, tmp_path):
    job, _ = held_job(client, tmp_path, resources={"processes": 200})
    assert shell(client, job["id"], "ls -d checkpoints; echo ${PACELINE_HOME-unset}") == (0, "checkpoints\nunset\n", "")
    assert is_cut_off(client, job["id"], "for _ in $(seq 220); do sleep 606 & done; wait; sleep 606")
    assert (client.wait(job["id"], 60)["error"]["kind"], running(service.process, "606")) == ("process_limit", [])
