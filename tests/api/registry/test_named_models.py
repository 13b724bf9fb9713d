"""Versions and aliases, and what they keep from being deleted."""

import hashlib
import io
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.client import ApiError
from paceline.states import Outcome
from paceline_control.releasing import release_due
from paceline_control.store.contents import garbage
from paceline_control.sweeps.driver import advance
from tests.api.acting import FILES, WINE, Running, on_sqlite, stored


def refusal(call, *arguments, **options):
    with pytest.raises(ApiError) as raised:
        call(*arguments, **options)
    return raised.value.status, str(raised.value)


def test_members_add_versions_and_move_an_alias_whose_history_says_who_did(people, trained):
    ada, bob, dee = people
    first, second = trained(ada), trained(bob)
    with ThreadPoolExecutor(4) as pool:  # as after a double click
        assert {each["version"] for each in pool.map(lambda _: ada.add_version("Churn", first), range(4))} == {1}
    assert bob.add_version("churn", second, note="more data")["version"] == 2
    ada.set_alias("churn", "production", 1)
    bob.set_alias("churn", "staging", "latest")
    for _ in range(2):
        bob.set_alias("churn", "Production", "staging")
    ada.remove_alias("churn", "staging")

    assert [(each["name"], each["project"], each["aliases"]) for each in bob.models()] == [
        ("Churn", "team", {"production": 2})
    ]
    assert [(each["version"], each["job"], each["aliases"], each["user"]) for each in ada.versions("churn")] == [
        (2, second, ["production"], "bob"),
        (1, first, [], "ada"),
    ]
    assert [
        (each["alias"], each["previous"], each["version"], each["user"]) for each in bob.alias_history("churn")
    ] == [
        ("staging", 2, None, "ada"),
        ("production", 1, 2, "bob"),
        ("staging", None, 2, "bob"),
        ("production", None, 1, "ada"),
    ]
    assert (dee.models(), refusal(dee.version, "churn")) == ([], (404, 'no model "churn".'))
    assert refusal(dee.add_version, "churn", trained(dee, project=None))[0] == 409

    assert 'has the alias "production"' in refusal(bob.delete_version, "churn", 2)[1]
    assert refusal(bob.delete_version, "churn", 1)[0] == 403
    bob.set_alias("churn", "production", 1)
    bob.delete_version("churn", 2)
    assert bob.add_version("churn", second)["version"] == 3
    assert 'has the alias "production"' in refusal(ada.delete_model, "churn")[1]
    ada.remove_alias("churn", "production")
    ada.delete_model("churn")
    ada.delete(first)


@on_sqlite
def test_what_is_wrong_with_a_name_a_job_or_a_version_is_said(people, trained):
    ada, *_ = people
    ada.add_version("churn", job_id := trained(ada))
    ada.set_alias("churn", "production", 1)
    private, unborn = trained(ada, project=None), ada.submit(WINE)["id"]
    for call, *arguments, words in (
        (ada.add_version, "a@b", job_id, "name: must begin with a letter"),
        (ada.add_version, "x" * 65, job_id, "up to 64"),
        (ada.add_version, "new", "job-000000000000", "job: no job"),
        (ada.add_version, "new", unborn, f"checkpoint: the job {unborn} has no checkpoint"),
        (ada.add_version, "churn", private, f"paceline edit {private} --project team --with-inputs"),
        (ada.set_alias, "churn", "7", 1, "alias: cannot be a number"),
        (ada.set_alias, "churn", "LATEST", 1, "alias: cannot be a number or latest"),
        (ada.set_alias, "churn", "live", 9, "has no version 9"),
        (ada.set_alias, "churn", "live", 10**30, "version: "),
        (ada.submit, WINE | {"warm_start": "model:chrun@production"}, 'warm_start.job: no model "chrun"; did you'),
        (ada.submit, WINE | {"warm_start": "model:churn@prodution"}, 'did you mean "production"'),
        (ada.submit, WINE | {"warm_start": {"job": "model:churn@1", "checkpoint": "latest"}}, "leave out"),
    ):
        assert words in refusal(call, *arguments)[1]
    assert [each["name"] for each in ada.models()] == ["churn"]


@on_sqlite
def test_a_waiting_job_keeps_the_version_that_its_alias_had_at_submit(people, trained, backend):
    ada, bob, _ = people
    old, new = (ada.add_version("churn", trained(ada)) for _ in range(2))
    ada.set_alias("churn", "production", 1)
    gate, model = bob.submit(WINE)["id"], "model:churn@production"
    specs = {
        "predict": {"predict": {"job": model, "data": "builtin:wine"}},
        "warm_start": WINE | {"warm_start": model},
        "inputs.m": {"command": "true", "inputs": {"m": model}},
    }
    waiting = {field: bob.submit(spec | {"after": [gate]})["id"] for field, spec in specs.items()}
    sweep = bob.submit(specs["warm_start"] | {"sweep": {"parameters": {"seed": [1]}}})
    assert sweep["spec"]["warm_start"] == {"job": old["job"], "checkpoint": old["checkpoint"]}
    ada.set_alias("churn", "production", 2)
    Running(backend).claim.end(Outcome.FINISHED)
    while release_due(backend.database, backend.jobs, backend.sweeps, lambda: None):
        pass

    for field, job_id in waiting.items():
        (read,) = (each for each in bob.lineage(job_id)["parents"] if each["field"] == field)
        assert (read["id"], read["checkpoint"]) == (old["job"], old["checkpoint"])
        said = {each["kind"]: each["message"] for each in bob.events(job_id)}
        assert ("released" in said, said["model"]) == (True, f"{field}: {model} is version 1, which this job keeps.")
        assert old["checkpoint"] in str(bob.dry_run(bob.given_spec(job_id)))
    assert bob.dry_run(specs["predict"])["predict"]["checkpoint"] == new["checkpoint"]


@on_sqlite
def test_nothing_that_made_a_version_can_be_deleted_however_far_back(people, trained, table, backend, tmp_path):
    ada, bob, _ = people
    (tmp_path / "code").mkdir()
    (tmp_path / "code/prepare.sh").write_text("true")
    script = {"command": "sh prepare.sh", "code": tmp_path / "code", "inputs": {"raw": table("raw")["data"]["train"]}}
    first = trained(ada, script)
    second = trained(ada, warm_start=first)
    bystander = trained(ada)
    third = trained(bob, table("last"), warm_start=second, after=[bystander])
    bob.add_version("churn", third)
    owners = {"ada": ada, "bob": bob}
    data = {each["name"]: (owners[each["owner"]].delete_dataset, each["id"]) for each in ada.datasets()}
    ada.delete(bystander)
    needed = [(bob.delete, third), (ada.delete, second), (ada.delete, first), *data.values()]
    assert len(needed) == 6

    for delete, subject in needed:
        assert refusal(delete, subject) == (
            409,
            f'version 1 of the model "churn" was made from {subject}; '
            "delete that first, with `paceline models delete churn 1`",
        )
    assert 'stays in the project "team"' in refusal(ada.change, first, project=None)[1]
    assert 'stays in the project "team"' in refusal(ada.change_dataset, data["raw"][1], project=None)[1]

    ada.remove_member("team", "bob")
    assert bob.version("churn")["job"] == third
    ada.delete_project("team")
    assert (ada.models(), bob.model("churn")["project"]) == ([], None)
    assert refusal(ada.delete, first)[1].startswith(f"a model of bob was made from {first};")
    while garbage.collect(backend.database, backend.storage):
        pass
    bob.download("model:churn@1", tmp_path / "model")
    assert (tmp_path / "model/model.safetensors").read_bytes() == FILES["model.safetensors"]

    bob.delete_version("churn", 1)
    for delete, subject in needed:
        delete(subject)
    assert ada.jobs() + ada.datasets() + bob.jobs() == []


def test_retention_spares_a_version_and_the_checkpoint_that_its_job_began_from(people, backend, tmp_path):
    ada, *_ = people
    parent = ada.submit(WINE | {"checkpoint": {"keep_last": 1}})["id"]
    running = Running(backend)
    running.checkpoint(2)
    child = ada.submit(WINE | {"warm_start": {"job": parent, "checkpoint": ada.checkpoints(parent)[0]["id"]}})["id"]
    ada.add_version("early", parent)
    running.checkpoint(4)
    running.checkpoint(6)
    assert [each["step"] for each in ada.checkpoints(parent)] == [2, 6]
    running.claim.end(Outcome.FAILED, "stopped", "data")

    running = Running(backend)
    running.checkpoint(2)
    running.claim.end(Outcome.FINISHED)
    ada.add_version("tuned", child)
    ada.delete_model("early")
    ada.resume(parent)
    Running(backend).checkpoint(8)
    while garbage.collect(backend.database, backend.storage):
        pass
    kept, _ = ada.checkpoints(parent)
    assert ada.download(parent, tmp_path / "kept", kept["id"])["step"] == 2


@on_sqlite
def test_a_version_stays_as_it_is_when_its_script_adds_results_to_the_best_checkpoint(people, backend, tmp_path):
    ada, *_ = people
    job_id, running = ada.submit({"command": "true"})["id"], Running(backend)

    def save(step, loss, occasion, *names):
        keys = [running.plane.write(running.ticket, f"s{step}", at, io.BytesIO(b"x")) for at in range(len(names))]
        file = {"size": 1, "sha256": hashlib.sha256(b"x").hexdigest()}
        record = stored(step, {name: file | {"key": key} for name, key in zip(names, keys, strict=True)}, 1)
        watch = {"metric": "val/loss", "mode": "min", "training": 0}
        record.fields |= {
            "metrics": {"val/loss": loss},
            "details": {"watch": watch, "explicit": True, "occasion": occasion},
        }
        running.report(record)

    save(1, 0.1, "save", "model")
    ada.add_version("churn", job_id)
    save(2, 0.5, "final", "model", "report")
    assert list(ada.download("model:churn@1", tmp_path / "version")["files"]) == ["model"]
    best = ada.download(job_id, tmp_path / "best")
    assert (best["step"], list(best["files"])) == (1, ["model", "report"])


@on_sqlite
def test_a_sweep_stands_for_its_winner_and_is_then_neither_deleted_nor_made_private(people, backend):
    ada, *_ = people
    search = {"parameters": {"env.RATE": ["1"]}, "metric": "val/loss", "trials": 1}
    sweep = ada.submit({"command": "true", "project": "team", "sweep": search})["id"]
    assert "has a value yet" in refusal(ada.add_version, "churn", sweep)[1]
    while advance(backend.database, backend.jobs):
        pass
    running = Running(backend)
    running.epoch(1, 2, 0.5, {"val/loss": 0.25})
    running.checkpoint()
    running.claim.end(Outcome.FINISHED)
    while advance(backend.database, backend.jobs):
        pass
    winner = ada.sweep(sweep)["best_job"]
    assert ada.add_version("churn", sweep)["job"] == winner
    assert f"was made from {winner}" in refusal(ada.delete, sweep)[1]
    assert "stays in the project" in refusal(ada.change, sweep, project=None)[1]
    assert [(each["id"], each["project"]) for each in ada.jobs()] == [(winner, "team")]


@on_sqlite
def test_a_version_whose_job_is_not_shared_shows_and_gives_nothing_of_it(people, trained, table, tmp_path):
    ada, bob, _ = people
    ada.add_version("churn", job_id := trained(ada, table("secret"), project=None))
    ada.change_model("churn", project="team")
    assert job_id not in str([bob.versions("churn"), bob.version("churn")])
    assert "is not shared with you" in refusal(bob.submit, WINE | {"warm_start": "model:churn"})[1]

    assert [each["kind"] for each in ada.share("team", [job_id], dry_run=True)["shared"]] == ["job", "dataset"]
    assert bob.jobs() + bob.datasets() == []
    ada.share("team", [job_id])
    assert bob.submit(bob.given_spec("model:churn"))["state"] == "queued"
