"""Registered data is read where it lies, and a script's inputs appear where it expects them."""

import json
import os

import obstore
import pytest

from paceline import Client
from paceline.client import ApiError
from tests.e2e.commands import await_line, folder_of, log, output_of, paused, run
from tests.e2e.specs import story
from tests.harness.results import succeed, train
from tests.harness.services import paceline

LIST = "cd $PACELINE_INPUT_D; pwd -P; find -L . -type f | sort | xargs cat"


def test_a_script_reads_the_registered_version_of_a_folder_where_it_lies(service, tmp_path):
    client, folder = service.client, folder_of({"a": "1", "sub/b": "2"}, tmp_path)
    dataset, spec = client.register(str(folder), "lies"), {"command": LIST, "inputs": {"d": "lies"}}
    first = train(client, spec)["id"]
    assert log(client, first) == [str(folder), "12"]
    assert f'version 1 of "lies" (2 files, 2 B, hash {dataset["sha256"][:12]}), from {folder}' in story(client, first)
    assert dataset["id"] in paceline("status", first, environment=service.environment).stdout

    (folder / "c").write_text("3")
    assert log(client, train(client, spec)["id"])[1] == "12"
    assert client.register(str(folder), "lies")["sha256"] != dataset["sha256"]
    assert log(client, train(client, spec)["id"]) == [str(folder), "132"]
    client.register(f"{folder}/[ac]*", "lies")
    assert log(client, train(client, spec)["id"])[1] == "13"
    assert [
        path for path in (service.home / "cache").glob("*-listed*/files/*") if not path.is_symlink() and path.is_file()
    ] == []


@pytest.mark.parametrize(("change", "fault"), [("echo 22 > b", "has changed"), ("rm b", "is gone")])
def test_a_change_to_a_folder_fails_the_script_that_ran_meanwhile_and_the_next(client, tmp_path, change, fault):
    folder = folder_of({"a": "1", "b": "2"}, tmp_path)
    spec = {"command": f"cd {folder}; {change}; echo kept > $PACELINE_OUTPUT/model"}
    spec |= {"inputs": {"d": client.register(str(folder), "changes")["id"]}}
    job = run(client, spec)
    assert (job["attempt"], job["error"]["kind"], output_of(client, job["id"])) == (1, "data", {"model": b"kept\n"})
    assert job["error"]["message"].startswith(f"inputs.d changed while the job ran: {folder}/b {fault}")
    job = run(client, spec)
    assert (job["attempt"], job["error"]["kind"]) == (1, "data")
    assert job["error"]["message"].startswith(f"inputs.d: {folder}/b {fault} since")


def test_an_input_appears_at_its_path_in_every_attempt_and_is_never_stored(service, tmp_path):
    files = {"data/raw/.gitkeep": "", "data/notes": "n", "corpus/x/a": "1", "labels.csv": "2"}
    script = """
        cat data/raw/x/a deep/er/y.csv data/notes; echo " in $PACELINE_ATTEMPT"; echo made > data/made
        rm deep/er/y.csv; echo replaced > deep/er/y.csv
        test $PACELINE_ATTEMPT = 2 || { echo ready; sleep 60; }
    """
    inputs = ["--input", "a=./corpus,at=./data/raw/", "--input", "b=labels.csv,at=deep/er/y.csv"]
    options = {"environment": service.environment, "cwd": folder_of(files | {"run.sh": script}, tmp_path)}
    client, job = (
        service.client,
        json.loads(paceline("submit", *inputs, "--json", "--", "sh", "run.sh", **options).stdout),
    )
    assert job["spec"]["inputs"]["a"] == {"dataset": client.datasets("corpus")[0]["id"], "at": "data/raw", "copy": True}
    await_line(client, job["id"], "ready")
    paused(client, job["id"])
    succeed(client, client.resume(job["id"])["id"])
    assert [line for line in log(client, job["id"]) if " in " in line] == ["12n in 1", "12n in 2"]
    assert output_of(client, job["id"]) == {"workdir/data/made": b"made\n"}


@pytest.mark.parametrize(
    ("more", "field"),
    [
        *(({"at": path}, "inputs.d.at") for path in ("../up", "/etc", "a/../../b", ".", "out", "out/in", "e", "e/f/g")),
        ({"at": "a", "copy": False}, "inputs.d.at"),
        ({"copy": False}, "inputs.d.copy"),
        ({"dataset": "absent"}, "inputs.d.dataset"),
        ({"path": "a"}, "inputs.d.path"),
    ],
)
def test_an_input_that_would_leave_the_working_folder_or_cannot_be_had_is_refused(client, tmp_path, more, field):
    upload = client.upload(folder_of({"a": "1"}, tmp_path) / "a")["id"]
    inputs = {"e": {"dataset": upload, "at": "e/f"}, "d": {"dataset": upload} | more}
    with pytest.raises(ApiError) as refusal:
        client.submit({"command": "true", "output": "out", "inputs": inputs})
    assert list(refusal.value.errors) == [field]


def test_a_script_gets_a_copy_of_the_registered_objects_or_their_address(cluster):
    client, store, prefix = cluster.client, cluster.store(), f"{cluster.settings['PACELINE_DATA_ROOTS']}/objects"
    for key, content in {"a": b"1", "empty": b"", "sub/b": b"2" * 6_000_000}.items():
        obstore.put(store, f"shared/objects/{key}", content)
    dataset = client.register(prefix, "objects")["id"]
    copied = {"command": "cd $PACELINE_INPUT_D; cat a empty sub/b | wc -c", "inputs": {"d": dataset}}
    addressed = {"command": "echo $PACELINE_INPUT_D", "inputs": {"d": {"dataset": dataset, "copy": False}}}
    assert [log(client, train(client, spec)["id"]) for spec in (copied, addressed)] == [["6000001"], [prefix]]

    obstore.put(store, "shared/objects/a", b"3")
    assert f"{prefix}/a has changed" in run(client, addressed)["error"]["message"]
    copied["inputs"]["d"] = client.register(prefix, "objects")["id"]
    obstore.delete(store, "shared/objects/sub/b")
    assert f"{prefix}/sub/b is gone" in run(client, copied)["error"]["message"]


def test_the_client_tells_how_far_it_is_with_packing_hashing_uploading_and_downloading(service, tmp_path):
    told, folder = {}, folder_of({"a/1": os.urandom(300_000), "b/2": os.urandom(300_000)}, tmp_path)
    with Client(
        service.url, service.token, progress=lambda what, *now: told.setdefault(what.split()[0], []).append(now)
    ) as client:
        job = train(client, {"command": "cp -r $PACELINE_INPUT_D/* $PACELINE_OUTPUT", "inputs": {"d": folder}})
        client.download(job["id"], tmp_path / "out")
    assert list(told) == ["Packing", "Hashing", "Uploading", "Downloading"]
    for calls in told.values():
        assert calls == sorted(set(calls))
        assert calls[0][0] < calls[-1][0] == calls[-1][1] == pytest.approx(600_000, abs=1000)
