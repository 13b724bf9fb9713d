"""A file of several jobs is submitted whole or not at all."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.formats.files.local_chain import local_spec
from paceline.spec import SpecError, chain
from tests.api.acting import WINE, on_sqlite

SCORE = {"predict": {"job": "train", "data": "builtin:wine"}}
TUNE = {"trainer": {"kind": "supervised", "network": {"pretrained": "trian"}}, "data": "builtin:wine"}


def listed(http):
    return [each["name"] for kind in ("jobs", "sweeps") for each in http.get(f"/v1/{kind}").json()["items"]]


def test_names_become_ids_in_any_order_and_a_request_that_is_sent_again_makes_nothing_more(ada, stage):
    search = WINE | {"warm_start": "train@latest", "sweep": {"parameters": {"seed": [1]}}}
    report = {"command": "true", "inputs": {"rows": "score", "model": "search"}}
    file = {"tags": "nightly", "jobs": {"report": report, "score": SCORE, "search": search, "train": WINE}}
    made, again = (ada.post("/v1/chains", json=file, headers={"Idempotency-Key": "k"}).json() for _ in range(2))
    ids = {name: each["id"] for name, each in made["jobs"].items()}
    assert (made["id"], next(iter(ids)), sorted(listed(ada))) == (ids["train"], "train", sorted(file["jobs"]))
    assert {name: each["id"] for name, each in again["jobs"].items()} == ids
    assert {name: each["job"] for name, each in made["jobs"]["report"]["spec"]["inputs"].items()} == {
        "rows": ids["score"],
        "model": ids["search"],
    }
    assert made["jobs"]["search"]["spec"]["warm_start"] == {"job": ids["train"], "checkpoint": "latest"}
    assert {tag for each in made["jobs"].values() for tag in each["spec"]["tags"]} == {"nightly"}
    assert ada.post("/v1/chains", json=file | {"tags": "other"}, headers={"Idempotency-Key": "k"}).status_code == 409
    assert [stage.finish(), stage.finish()] == [ids["train"], ids["score"]]


@on_sqlite
def test_a_file_with_one_fault_is_refused_by_its_field_and_none_of_it_is_submitted(ada, stage):
    faults = [
        ({"a": WINE | {"after": "b"}, "b": WINE | {"warm_start": "a"}}, "jobs.a.after", "cycle"),
        ({"a": WINE | {"after": ["a"]}}, "jobs.a.after", "cycle"),
        ({"b": WINE | {"after": "trian"}}, "jobs.b.after", 'did you mean "train"'),
        ({"b": TUNE}, "jobs.b.trainer.network.pretrained", 'did you mean "train"'),
        ({"b": {"command": "true", "inputs": {"x": "trian"}}}, "jobs.b.inputs.x", 'no dataset "trian"'),
        ({"b": WINE | {"after": "job-000000000000"}}, "jobs.b.after.0", "no job"),
        ({"b": WINE | {"epoch": 1}}, "jobs.b.epoch", '"epochs"'),
        (
            {"b": {"command": "true", "inputs": {"x": {"job": "train", "format": "huggingface"}}}},
            "jobs.b.inputs.x.job",
            "train is",
        ),
        ({"a.b": WINE}, "jobs.a.b", "name"),
        ({"b": None}, "jobs.b", "spec"),
        ({f"j{number}": WINE for number in range(250)}, "jobs", "250"),
    ]
    for jobs, field, said in faults:
        for path in ("/v1/chains", "/v1/specs/check"):
            (error,) = ada.post(path, json={"jobs": {"train": WINE} | jobs}).json()["errors"]
            assert (error["field"], said in error["message"]) == (field, True), error
    assert listed(ada) == []


def test_a_file_that_passes_a_limit_at_its_last_job_leaves_none(user):
    bob = user("bob", queued_jobs=2)
    file = {"jobs": {"train": WINE, "score": SCORE, "again": SCORE}}
    assert (bob.post("/v1/chains", json=file).status_code, listed(bob)) == (429, [])


@on_sqlite
def test_a_check_stores_nothing_and_gives_a_file_that_can_be_submitted(ada):
    checked = ada.post("/v1/specs/check", json={"jobs": {"train": WINE, "score": SCORE}}).json()
    assert (checked["spec"]["jobs"]["score"]["predict"]["job"], listed(ada)) == ("train", [])
    assert [each.partition(":")[0] for each in checked["warnings"]] == ["train", "score"]  # there is no worker
    assert ada.post("/v1/chains", json=checked["spec"]).status_code == 201


def test_a_name_goes_before_a_folder_of_that_name_and_paths_lie_beside_the_file_unless_they_were_typed(
    tmp_path, monkeypatch
):
    for folder in ("specs/prepare", "specs/rows", "rows"):
        (tmp_path / folder).mkdir(parents=True)
    jobs = {
        "prepare": {"command": "true", "inputs": {"x": "rows"}},
        "b": {"command": "true", "inputs": {"x": "prepare"}},
    }
    (file := tmp_path / "specs" / "chain.json").write_text(json.dumps({"jobs": jobs}))
    monkeypatch.chdir(tmp_path)
    local = local_spec(file, {"jobs.b.inputs.y": "rows"})
    paths = {
        name: {role: each[0].resolve() for role, each in spec.paths.items()} for name, spec in local.members.items()
    }
    assert paths == {"prepare": {"inputs.x": tmp_path / "specs/rows"}, "b": {"inputs.y": tmp_path / "rows"}}
    assert local.document(lambda spec: spec.document({}))["jobs"]["b"]["inputs"]["x"] == "prepare"
    with pytest.raises(SpecError, match=r"jobs\.NAME\.resources"):
        local_spec(file, {"resources.devices": 2})


@settings(max_examples=100)
@given(st.lists(st.sets(st.integers(0, 5), max_size=2), min_size=6, max_size=6))
def test_a_file_is_refused_just_when_a_job_can_reach_itself_and_else_each_job_follows_its_parents(edges):
    reach = [set(each) for each in edges]
    for _ in edges:
        reach = [each.union(*(reach[other] for other in each)) for each in reach]
    specs = {f"j{number}": {"after": [f"j{other}" for other in each]} for number, each in enumerate(edges)}
    ids = {name: f"job-{name[1:]:0>12}" for name in specs}
    if any(number in each for number, each in enumerate(reach)):
        with pytest.raises(SpecError, match="cycle"):
            chain.linked(specs, ids)
        return
    order = list(linked := chain.linked(specs, ids))
    assert all(order.index(parent) < order.index(name) for name, spec in specs.items() for parent in spec["after"])
    assert {name: chain.with_names(spec, ids) for name, spec in linked.items()} == specs
