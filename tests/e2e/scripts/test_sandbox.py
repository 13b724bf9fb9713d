"""Packages, and the sandbox, on a service that runs all own code under bubblewrap."""

import ast
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from paceline import Client
from tests.e2e.commands import await_line, folder_of, log, output_of, paused, python, run
from tests.e2e.specs import WINE, kinds, story
from tests.harness.compose import program
from tests.harness.processes import until
from tests.harness.results import succeed, train
from tests.harness.services import Embedded


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    return tmp_path_factory.mktemp("wheels")


@pytest.fixture(scope="module")
def boxed(tmp_path_factory, wheels):
    """Its home lies within a folder that sandboxed code may read. Its only index is the folder `wheels`."""
    program("bwrap")
    folder = tmp_path_factory.mktemp("sandboxed")
    settings = {"PACELINE_ALLOW_USER_CODE": "sandboxed", "PACELINE_SANDBOX_PATHS": f"{wheels},{folder}"}
    settings |= {"UV_FIND_LINKS": wheels, "UV_OFFLINE": 1, "PACELINE_TOKEN": "the-services-token"}
    settings |= {"PACELINE_DATA_ROOTS": tmp_path_factory.getbasetemp()}
    with Embedded(folder, "--devices", 2, "--accelerator", "cpu", **settings) as service:
        yield service


def publish(wheels, name, version, needs=(), source=""):
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{name}.py": f"version = {version!r}\n{source}",
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in needs),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(wheels / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for file, text in (files | {f"{info}/RECORD": "".join(f"{each},,\n" for each in files)}).items():
            wheel.writestr(file, text)


LOOKING = """
import glob, os, pathlib

def look(home, neighbour, pids, unlisted, prefix):
    def can(action):
        try:
            action()
        except OSError:
            return False
        return True

    read = lambda path: can(pathlib.Path(path).read_bytes)
    def environments():
        for path in glob.glob("/proc/[0-9]*/environ"):
            yield pathlib.Path(path).read_bytes() if read(path) else b""

    print("sees", sorted(name for name, found in {
        "database": read(f"{home}/paceline.db"),
        "token": read(f"{home}/token"),
        "store": os.path.exists(f"{home}/objects"),
        "environment": any(b"the-services-token" in each or b"neighbours-secret" in each for each in environments()),
        "another job's files": read(f"{neighbour}/private"),
        "processes": any(can(lambda: os.kill(pid, 0)) for pid in pids),
        "other files": read(unlisted) or os.path.exists("/etc/shadow"),
        "a writable system": os.access(os.__file__, os.W_OK) or os.access(prefix, os.W_OK),
        "its own folder": can(pathlib.Path("mine").touch),
    }.items() if found))

def build(shape, outputs, **where):
    import torch
    look(**where)
    return torch.nn.Linear(shape[0], outputs)
"""


def test_no_kind_of_own_code_sees_the_service_or_another_job(boxed, tmp_path):
    client = boxed.client
    with Client(boxed.url, client.create_user("neighbour")["token"]) as other:
        other.set_secret("KEY", "neighbours-secret")
        theirs = other.submit(python('(out / "private").touch(); print("in", out); time.sleep(600)', secrets=["KEY"]))
    (tmp_path / "unlisted").touch()
    where = {
        "home": str(boxed.home),
        "neighbour": await_line(client, theirs["id"], "in").split()[1],
        "pids": [boxed.process.popen.pid, *(each.pid for each in boxed.process.descendants())],
        "prefix": sys.prefix,
        "unlisted": str(tmp_path / "unlisted"),
    }
    looking = f"import looking; looking.look(**{where})"
    backend = f"{looking}; raise SystemExit(1)"
    build = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    files = {"looking.py": LOOKING, "p/looking.py": LOOKING, "p/backend.py": backend, "p/pyproject.toml": build}
    code, only_its_own = folder_of(files, tmp_path), "sees ['its own folder']"

    assert log(client, train(client, {"command": ["python", "-c", looking], "code": code})["id"]) == [only_its_own]
    trainer = {"kind": "supervised", "network": {"factory": "looking:build", "args": where}}
    job = train(client, WINE | {"code": code / "looking.py", "trainer": trainer})
    assert only_its_own in log(client, job["id"])
    error = run(client, {"command": "true", "code": code, "packages": ["./p"]})["error"]
    assert (error["kind"], only_its_own in error["message"]) == ("environment", True), error

    outside = subprocess.check_output([sys.executable, "-c", looking], cwd=code, text=True)
    assert len(ast.literal_eval(outside.removeprefix("sees "))) == 9  # so each of the checks can fail
    client.wait(client.cancel(theirs["id"])["id"])


def test_the_worker_follows_no_link_for_a_script_and_inputs_are_read_only(boxed, tmp_path):
    line = f"""
        ln -s {boxed.home}/token $PACELINE_OUTPUT/token; ln -s {boxed.home} $PACELINE_OUTPUT/home
        echo $LD_PRELOAD > $PACELINE_OUTPUT/kept; ! touch $PACELINE_INPUT_D/a && ! ln -sfT / $PACELINE_OUTPUT
    """
    spec = {"command": line, "inputs": {"d": folder_of({"a": "1"}, tmp_path)}, "env": {"LD_PRELOAD": "libm.so.6"}}
    assert output_of(boxed.client, train(boxed.client, spec)["id"]) == {"kept": b"libm.so.6\n"}


def test_a_registered_folder_is_read_only_and_shows_neither_its_neighbours_nor_its_hidden_files(boxed, tmp_path):
    files = {"data/a": "1", "data/.env": "key", "data/.git/config": "key", "blobs/b": "2", "other": "3"}
    root = folder_of(files, tmp_path)
    tries = ["touch d/new", "chmod 600 d/a", f"chmod 600 {root}/blobs/b", f"cat {root}/other", f"grep -r key {root}"]
    line = "; ".join(["cat d/*", *(f"if {each} 2> /dev/null; then echo could {each}; fi" for each in tries)])
    for expected in ("1", "12"):
        inputs = {"d": {"dataset": boxed.client.register(f"{root}/data", "boxed")["id"], "at": "d"}}
        assert log(boxed.client, train(boxed.client, {"command": line, "inputs": inputs})["id"]) == [expected]
        (root / "data" / "b").unlink(missing_ok=True)
        (root / "data" / "b").symlink_to("../blobs/b")


def test_a_sandboxed_script_keeps_what_it_writes_around_its_code_and_no_link_there_leads_to_the_service(boxed):
    line = f"""
        mkdir ../models; echo above > draft; mv draft ../models/a; echo home > ~/b; ln -s ~/b $PACELINE_OUTPUT/b
        ln -s {boxed.home}/paceline.db database; ln -s {boxed.home} ../home; ln -s $PWD/database $PACELINE_OUTPUT/c
        cd $TMPDIR; mkdir run; echo temporary > run/e; ln -s $TMPDIR/run last; ln -s $TMPDIR/last $PACELINE_OUTPUT/d
        ln -s {boxed.home}/paceline.db out; ln -s $TMPDIR/out $TMPDIR/../{boxed.home}/paceline.db $PACELINE_OUTPUT
    """
    found = output_of(boxed.client, train(boxed.client, {"command": line})["id"])
    assert found == {"workdir/__parent__/models/a": b"above\n", "b": b"home\n", "d/e": b"temporary\n"}


def test_a_unix_socket_fits_in_tmpdir_wherever_the_worker_has_its_home(boxed):
    source = """
        import socket, tempfile
        socket.socket(socket.AF_UNIX).bind(tempfile.gettempdir() + "/" + "s" * 90)
        subprocess.run("rm -r $TMPDIR/*", shell=True, check=True)
        (out / "kept").write_text("1")
    """
    assert output_of(boxed.client, train(boxed.client, python(source))["id"]) == {"kept": b"1"}


def test_a_sandboxed_script_has_time_to_save_on_sigterm(boxed):
    line = "(trap 'sleep 0.3; echo saved > $PACELINE_OUTPUT/a; exit' TERM; echo ready; sleep 600 & wait); echo after"
    job_id = boxed.client.submit({"command": line})["id"]
    await_line(boxed.client, job_id, "ready")
    assert output_of(boxed.client, paused(boxed.client, job_id)["id"]) == {"a": b"saved\n"}


def test_two_jobs_run_at_once_with_their_own_versions_over_the_workers_torch(boxed, wheels):
    for version in ("1.0", "2.0"):
        publish(wheels, "gadget", version, needs=["torch>=2"])
    source = """
        import gadget, importlib.util
        print("has", gadget.version, importlib.util.find_spec("torch").origin)
        launchers = subprocess.getoutput("bash -c 'type -ap torchrun'").split()  # the first only passes the call on
        print("torchrun", launchers[1].startswith(sys.prefix))
        time.sleep(600)
    """
    jobs = [boxed.client.submit(python(source, packages=[f"gadget=={each}"]))["id"] for each in ("1.0", "2.0")]
    found = [await_line(boxed.client, job_id, "has").split()[1:] for job_id in jobs]
    assert [(version, Path(torch).is_relative_to(boxed.home)) for version, torch in found] == [
        ("1.0", False),
        ("2.0", False),
    ]
    assert await_line(boxed.client, jobs[0], "torchrun") == "torchrun True"
    assert [boxed.client.cancel(job_id)["packages"] for job_id in jobs] == [["gadget==1.0"], ["gadget==2.0"]]
    error = run(boxed.client, {"command": "true", "packages": ["gadget==3.0"]})["error"]
    assert (error["kind"], "gadget==3.0" in error["message"]) == ("environment", True)


def test_a_job_keeps_the_versions_that_it_began_with_until_its_requirements_change(boxed, wheels, tmp_path):
    client = boxed.client
    publish(wheels, "top", "1.0", needs=["below"])
    publish(wheels, "below", "1.0")
    code = folder_of({"requirements.txt": "top  # unpinned\n"}, tmp_path)
    spec = python("import top, below; sys.exit(top.version + below.version)", code=code, packages="requirements.txt")
    job_id = run(client, spec)["id"]
    publish(wheels, "top", "2.0", needs=["below"])
    publish(wheels, "below", "2.0")
    for folder in boxed.home.glob("cache/packages-*/environment"):  # as on another worker
        folder.rename(tmp_path / folder.parent.name)
    client.wait(client.resume(job_id)["id"])
    (code / "requirements.txt").write_text("top<2\n")
    assert client.wait(client.resume(job_id, code=code)["id"])["packages"] == ["below==2.0", "top==1.0"]
    assert log(client, job_id) == ["1.01.0", "1.01.0", "1.02.0"]


@pytest.mark.slow
def test_a_trainer_gets_packages_variables_and_secrets_and_pauses_in_the_sandbox(boxed, wheels):
    source = """
import os, torch
def build(shape, outputs):
    print("built with", os.environ["COLOUR"], os.environ["KEY"])
    return torch.nn.Linear(shape[0], outputs)
"""
    publish(wheels, "networks", "1.0", source=source)
    client = boxed.client
    client.set_secret("KEY", "the-key")
    spec = WINE | {"trainer": {"kind": "supervised", "network": "networks:build"}, "epochs": 100_000}
    spec |= {"packages": ["networks"], "env": {"COLOUR": "red"}, "secrets": ["KEY"], "resources": {"devices": 2}}
    job_id = client.submit(spec | {"early_stopping": False, "compile": False})["id"]
    until(lambda: client.metrics(job_id))
    job = paused(client, job_id)
    assert client.checkpoints(job_id)[-1]["step"] == job["progress"]["step"] > 0
    assert "built with red ***" in log(client, job_id)


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("TEST_COMPILED"), reason="`make test-compiled` runs it")
def test_a_cnn_compiles_in_the_sandbox_and_a_pause_does_not_wait_for_that(boxed, tmp_path):
    source = """
        import torch
        from torch import nn
        def build(shape, outputs):
            layers = nn.Conv2d(1, 8, 3, padding=1), nn.MaxPool2d(3, ceil_mode=True), nn.GroupNorm(2, 8), nn.ReLU()
            return nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, outputs)).to(memory_format=torch.channels_last)
    """
    client, code = boxed.client, folder_of({"small.py": source}, tmp_path)
    spec = {"trainer": {"kind": "supervised", "network": "small:build"}, "code": code, "optimizer": "SGD"}
    spec |= {"data": {"train": "builtin:digits"}, "epochs": 1, "resources": {"devices": 2}}
    job_id = client.submit(spec | {"compile": True})["id"]
    await_line(client, job_id, "compiling")
    until(lambda: list(boxed.home.glob("cache/*kernels*/**/*-*")), what="the build's folder")
    paused(client, job_id)
    assert not {"compile", "killed"} & set(kinds(client, job_id))
    assert not client.checkpoints(job_id)

    succeed(client, client.resume(job_id)["id"], 400)
    assert re.search("`objective` was (compiled|loaded)", story(client, job_id))
    assert sorted(each.suffix for each in boxed.home.glob("cache/*kernels*/**/*[-.]*")) == [".lock", ".pt2"]
    compiled, eager = (client.metrics(each)[0]["values"] for each in (job_id, train(client, spec)["id"]))
    for name in ("train/loss", "train/grad_norm", "val/loss"):
        assert compiled[name] == pytest.approx(eager[name], rel=1e-4)


@pytest.mark.slow
def test_where_bubblewrap_does_not_work_the_worker_says_so_and_runs_no_own_code(tmp_path):
    broken = folder_of({"bwrap": "#!/bin/sh\necho 'No permissions to create new namespace' >&2; exit 1"}, tmp_path)
    (broken / "bwrap").chmod(0o755)
    settings = {"PACELINE_ALLOW_USER_CODE": "sandboxed", "PATH": f"{broken}:{os.environ['PATH']}"}
    with Embedded(tmp_path, **settings) as service:
        job_id = service.client.submit({"command": f"touch {tmp_path}/ran"})["id"]
        succeed(service.client, service.client.submit(WINE)["id"])
        job = service.client.job(job_id)
    assert job["state"] == "queued"
    for text in (job["reason"], service.process.log.read_text()):
        assert "bubblewrap does not work (No permissions to create new namespace)" in text
    assert not (tmp_path / "ran").exists()
