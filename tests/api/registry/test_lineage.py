"""What a job was made from, who may see that, and the downloads of its data and its code."""

import hashlib
import io
import json
import os
import tarfile

import pytest
from typer.testing import CliRunner

from paceline.client import ApiError
from paceline.formats.files.replacing import WouldReplaceError
from paceline.states import Outcome
from paceline_cli.main import app
from tests.api.acting import WINE, Running, on_sqlite
from tests.e2e.commands import folder_of

DIGEST = "ab" * 32


def files_in(folder):
    found = (each for each in folder.rglob("*") if each.is_file())
    return {str(each.relative_to(folder)): (each.read_bytes(), os.access(each, os.X_OK)) for each in found}


def test_lineage_shows_each_user_only_what_they_may_see(people, trained, table):
    ada, bob, _ = people
    hidden = trained(ada, name="hers", project=None)
    job_id = trained(ada, spec := table("payroll"), warm_start=hidden, project=None)
    ada.change(job_id, project="team")
    shared, private = (trained(bob, warm_start=job_id, name=str(each), project=each) for each in ("team", None))
    bob.add_version("his", private)
    ada.add_version("ours", job_id)

    def seen(client):
        found = client.lineage(job_id)
        parents = [(each["field"], each["name"], each["available"]) for each in found["parents"]]
        return parents, [each["id"] for each in found["children"]], found["child_count"]

    assert seen(ada) == ([("data.train", "payroll", True), ("warm_start", "hers", True)], [shared], 1)
    assert seen(bob) == ([("data.train", None, False), ("warm_start", None, False)], [private, shared], 2)
    sha256 = hashlib.sha256(spec["data"]["train"].read_bytes()).hexdigest()
    assert (sha256 in str(ada.lineage(job_id)), sha256 in str(bob.lineage(job_id))) == (True, False)
    assert bob.lineage("model:ours@1")["models"] == [{"model": "ours", "version": 1, "aliases": []}]
    assert [each["name"] for each in ada.lineage(hidden)["parents"]] == ["builtin:wine"]


@on_sqlite
def test_a_checkpoint_keeps_the_code_and_the_image_that_made_it_when_its_job_goes_on_with_others(
    people, backend, http, tmp_path
):
    ada, *_ = people
    first, second = (folder_of({"run.sh": text}, tmp_path) for text in ("echo 1", "echo 2"))
    job_id = ada.submit({"command": "sh run.sh", "code": first, "image": "example.org/torch:2"})["id"]
    running = Running(backend, runs_images=True)
    running.plane.pin_image(running.ticket, f"sha256:{DIGEST}")
    running.checkpoint(2)
    running.claim.end(Outcome.FAILED, "a bug", "user_code")
    ada.resume(job_id, code=second)
    ada.add_version("walk", job_id)
    Running(backend, runs_images=True).checkpoint(4)
    new, old = (
        {"kind": "code", "field": "code", "id": each["id"], "sha256": each["sha256"]} for each in ada.datasets()
    )
    image = {"kind": "image", "field": "image", "id": "example.org/torch:2", "sha256": DIGEST}

    ada.download("model:walk@1", tmp_path / "version")
    written = (tmp_path / "version/.paceline-lineage.json").read_bytes()
    assert json.loads(written) == {"job": job_id, "parents": [old, image]}
    with tarfile.open(fileobj=io.BytesIO(http.get(f"/v1/jobs/{job_id}/checkpoints/latest/archive").content)) as tar:
        assert json.load(tar.extractfile(".paceline-lineage.json"))["parents"] == [new, image, old | {"replaced": True}]
    again = ada.given_spec("model:walk@1")
    assert (again["code"], again["image"]) == (old["id"], f"example.org/torch:2@sha256:{DIGEST}")
    assert [each["id"] for each in ada.lineage("model:walk@1")["parents"]] == [old["id"], image["id"]]
    with pytest.raises(ApiError, match='the model "walk" was made from'):
        ada.delete_dataset(old["id"])


@on_sqlite
def test_a_downloaded_code_folder_is_the_same_folder_and_is_known_again(people, tmp_path):
    ada, bob, _ = people
    files = {f"src/{number}.py": f"x = {number // 2}" for number in range(120)} | {"run": "true", "é/empty": ""}
    ((code := folder_of(files, tmp_path)) / "run").chmod(0o755)
    stored = ada.upload_code(code, project="team")
    bob.download(stored["id"], tmp_path / "copy")
    assert files_in(tmp_path / "copy") == files_in(code)
    assert bob.upload_code(tmp_path / "copy")["sha256"] == stored["sha256"]

    (tmp_path / "copy/run").write_text("mine")
    with pytest.raises(WouldReplaceError, match="copy/run"):
        bob.download(stored["id"], tmp_path / "copy")


@on_sqlite
def test_a_registered_dataset_is_downloaded_only_as_it_was_registered(people, tmp_path):
    ada, *_ = people
    (tmp_path / "allowed").mkdir()
    source = folder_of({"a.csv": "x,y\n1,2\n", "b.csv": "x,y\n3,4\n"}, tmp_path / "allowed")
    dataset = ada.register(str(source), "rows")["id"]
    ada.download(dataset, tmp_path / "copy")
    assert files_in(tmp_path / "copy") == files_in(source)

    (source / "b.csv").write_text("x,y\n30,40\n")
    with pytest.raises(ApiError, match=r"b\.csv has changed since its dataset was made"):
        ada.download(dataset, tmp_path / "stale")
    assert files_in(tmp_path / "stale") == {}


@on_sqlite
def test_the_commands_name_share_trace_and_delete_a_model(people, trained, table, http, tmp_path, monkeypatch):
    ada, bob, _ = people
    monkeypatch.chdir(tmp_path)

    def run(*words):
        environment = {"PACELINE_URL": ada.url, "PACELINE_TOKEN": ada._api.headers["Authorization"].split()[1]}
        done = CliRunner().invoke(app, words, env=environment, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return [line.split() for line in done.stdout.splitlines()], done.stderr

    base = trained(ada, table("early"), name="base", project=None)
    tuned = trained(ada, table("late"), name="tuned", warm_start=base, project=None)
    late, early = (each["id"] for each in ada.datasets())
    assert run("models", "add", "churn", tuned, "--note", "first")[0][1][:2] == ["1", tuned]
    run("models", "alias", "churn", "production", "1")
    assert run("models")[0][1][:3] == ["churn", "production=1", "1"]
    assert run("models", "history", "churn")[0][1][2:] == ["production", "1", "ada"]
    assert [line[:-1] for line in run("lineage", "model:churn@production")[0][2:5]] == [
        ["data.train", late, "late"],
        ["warm_start", base, "base"],
        ["·", "data.train", early, "early"],
    ]
    assert run("download", "model:churn@production")[0] == [["checkpoints/churn@1"]]
    assert run("download", late)[0] == [[f"datasets/{late}"]]
    assert (tmp_path / "datasets" / late / "late.csv").read_bytes() == (tmp_path / "late.csv").read_bytes()

    assert f"paceline edit {tuned} --project team --with-inputs" in run("edit", tuned, "--project", "team")[1]
    assert bob.datasets() == []
    run("models", "share", "churn", "--project", "team", "--with-inputs")
    assert {each["id"] for each in bob.datasets() + bob.jobs()} == {late, base, tuned}
    assert bob.submit(bob.given_spec(tuned))["state"] == "queued"

    run("models", "unalias", "churn", "production")
    run("models", "delete", "churn", "1")
    assert run("models", "show", "churn")[0][1:] == []
    run("models", "delete", "churn", "--all")
    assert ada.models() == []


@on_sqlite
def test_sharing_takes_nothing_from_another_project(people, trained, tmp_path):
    ada, *_ = people
    ada.create_project("other")
    (tmp_path / "rows.csv").write_text("x,label\n1,a\n2,b\n")
    dataset = ada.upload(tmp_path / "rows.csv", project="other")["id"]
    job_id = trained(ada, WINE | {"data": {"train": dataset, "target": "label"}})
    assert ada.share("team", [job_id]) == {
        "shared": [],
        "withheld": [{"id": dataset, "name": "rows", "kind": "dataset"}],
    }
    assert ada.datasets()[0]["project"] == "other"
