"""Images on a sandboxed service. It and its registries run in a `Site`, so that nothing reaches a real network."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from paceline import Client
from tests.e2e.commands import await_line, folder_of, log, output_of, paused, run
from tests.harness import images
from tests.harness.images import PASSWORD, USER, DockerRegistry, MadeImage
from tests.harness.network import OUTSIDE, OWN, PORT, Site
from tests.harness.results import train
from tests.harness.services import Embedded


@pytest.fixture(scope="module")
def boxed(tmp_path_factory):
    """Its operator has logged in to the private registry, and opened it to jobs. Its home lies in a shown folder."""
    images.require_tools()
    folder = tmp_path_factory.mktemp("boxed")
    (folder / "shown").write_text("for all\n")
    with (
        Site() as site,
        site.machine(),
        DockerRegistry(tmp_path_factory.mktemp("boxed") / "private", private=True) as private,
        DockerRegistry(tmp_path_factory.mktemp("boxed") / "closed") as closed,
    ):
        settings = {
            "PACELINE_ALLOW_USER_CODE": "sandboxed",
            "PATH": images.PATH,
        }
        settings |= {"PACELINE_SANDBOX_PATHS": folder, "PACELINE_SANDBOX_OPEN": private.address}
        settings |= {"HOME": private.logged_in(tmp_path_factory.mktemp("account"))}
        settings |= {"PACELINE_DATA_ROOTS": tmp_path_factory.getbasetemp()}
        made = MadeImage(images.system("sh", "bash"))
        with Embedded(folder, "--devices", 2, "--accelerator", "cpu", **settings) as service:
            service.client.set_secret("LOGIN", f"{USER}:{PASSWORD}")
            spec = {"image": private.push("team/boxed:1", made)[0], "image_secret": "LOGIN"}
            yield SimpleNamespace(**vars(service), spec=spec, closed=closed, made=made)


def test_an_image_hides_all_that_the_sandbox_does(boxed, tmp_path):
    client, root = boxed.client, folder_of({"data/a": "1\n", "data/.env": "key", "other": "3"}, tmp_path)
    with Client(boxed.url, client.create_user("neighbour")["token"]) as other:
        line = "touch $PACELINE_OUTPUT/private; echo in $PACELINE_OUTPUT; sleep 600"
        theirs = other.submit({"command": line})["id"]
    shared = f"/dev/shm/paceline-test-{os.getpid()}"
    tries = {
        "database": f"cat {boxed.home}/paceline.db",
        "cache": f"ls {boxed.home}/cache/image-*/image.json",
        "neighbour": f"cat {await_line(client, theirs, 'in').split()[1]}/private",
        "environment": f"cat /proc/{boxed.process.popen.pid}/environ",
        "process": f"kill -0 {boxed.process.popen.pid}",
        "other-files": f"cat {root}/other",
        "hidden-files": f"[[ -s {root}/data/.env ]]",
        "the-workers-python": f"ls {sys.prefix}",
        "writing-an-input": f"touch {root}/data/new",
        "shared-memory": f"cat {shared}",
        "loopback": f"cat < /dev/tcp/127.0.0.1/{PORT}",
        "host": f"cat < /dev/tcp/{OWN}/{PORT}",
        "outside": f"cat < /dev/tcp/{OUTSIDE}/{PORT}",
        "shown": f"cat {boxed.home.parent}/shown",
        "its-input": f"cat {root}/data/a",
    }
    line = "\n".join(f"if ({each}) &> /dev/null; then echo {name}; fi" for name, each in tries.items())
    inputs = {"d": client.register(f"{root}/data", "boxed")["id"]}
    Path(shared).touch()
    try:
        job = train(client, boxed.spec | {"command": line, "inputs": inputs})
        unconfined = subprocess.run(["bash", "-c", line], capture_output=True, text=True).stdout
    finally:
        Path(shared).unlink()
        client.cancel(theirs)
    assert log(client, job["id"]) == ["outside", "shown", "its-input"]
    assert unconfined.split() == list(tries)  # so each of them can succeed


def test_a_job_saves_on_sigterm_changes_no_cached_image_and_has_no_link_followed_for_it(boxed):
    line = f"""
        echo changed > /bin/env; ln -s {boxed.home}/paceline.db $PACELINE_OUTPUT/database
        (trap 'sleep 0.3; echo saved > $PACELINE_OUTPUT/a; exit' TERM; echo ready; sleep 600 & wait); echo after
    """
    job_id = boxed.client.submit(boxed.spec | {"command": line})["id"]
    await_line(boxed.client, job_id, "ready")
    assert output_of(boxed.client, paused(boxed.client, job_id)["id"]) == {"a": b"saved\n"}
    train(boxed.client, boxed.spec | {"command": ["env"]})


def test_tmpdir_is_short_enough_for_a_socket_and_a_link_into_it_is_followed(boxed):
    line = "echo ${#TMPDIR} > $TMPDIR/length; ln -s $TMPDIR/length $PACELINE_OUTPUT/length"
    assert int(output_of(boxed.client, train(boxed.client, boxed.spec | {"command": line})["id"])["length"]) < 16


def test_a_pull_gets_neither_the_workers_login_nor_its_loopback(boxed):
    error = run(boxed.client, {"image": boxed.spec["image"], "command": "true"})["error"]
    assert "needs `image_secret`" in error["message"]

    name = boxed.closed.push("team/boxed:1", boxed.made)[0]
    job = run(boxed.client, {"image": name, "command": "true"})
    assert ("PACELINE_SANDBOX_OPEN" in job["error"]["message"], job["attempt"]) == (True, 1)
    assert "skopeo" not in boxed.closed.process.log.read_text()


def test_an_uploaded_image_runs_in_the_sandbox(boxed, tmp_path):
    (file := tmp_path / "image.tar").write_bytes(boxed.made.as_docker_save())
    assert log(boxed.client, train(boxed.client, {"image": file, "command": "ls /bin/bash"})["id"]) == ["/bin/bash"]
