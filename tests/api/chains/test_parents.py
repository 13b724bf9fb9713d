"""Jobs that name other jobs: how they wait, what they are then given, and what they keep from being deleted."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.plane.pools import PoolInfo, PoolReport
from paceline.states import Outcome
from paceline_control.releasing import release_due
from paceline_control.scheduler.rounds import place
from paceline_control.store.contents import garbage
from tests.api.acting import FILES, WINE, Running, on_sqlite, post, pretrained, upload

TABLE = b"width,label\n1,a\n2,b\n"
CONFIG = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}
MODEL = FILES | {"model/config.json": json.dumps(CONFIG | {"intermediate_size": 128}).encode()}
SWEEP = {"sweep": {"parameters": {"seed": [1, 2]}, "metric": "val/loss", "parallel": 1, "search": "grid"}}


def script(http, **more):
    return http.post("/v1/jobs", json={"command": "true"} | more).raise_for_status().json()["id"]


def get(http, job_id):
    return http.get(f"/v1/{job_id.partition('-')[0]}s/{job_id}").raise_for_status().json()


def refusal(http, spec):
    answer = http.post("/v1/jobs", json=spec)
    assert answer.status_code == 422, answer.text
    return {each["field"]: each["message"] for each in answer.json()["errors"]}


def ways_to_name(job_id):
    return {
        "after.0": WINE | {"after": job_id},
        "warm_start.job": WINE | {"warm_start": job_id},
        "predict.job": {"predict": {"job": job_id, "data": "builtin:wine"}},
        "inputs.x.job": {"command": "true", "inputs": {"x": job_id}},
        "inputs.y.job": {"command": "true", "inputs": {"y": {"job": job_id, "format": "huggingface"}}},
        "data.train.job": WINE | {"data": {"train": {"job": job_id, "path": "rows.csv"}, "target": "label"}},
        "trainer.network.pretrained": WINE | {"trainer": {"kind": "supervised", "network": {"pretrained": job_id}}},
    }


def test_in_every_field_a_child_waits_with_no_device_and_then_gets_the_checkpoint_that_its_parent_ended_with(
    ada, stage
):
    parent = post(ada, name="first", trainer=pretrained(ada))
    stage.save(attempt := stage.start(), step=1)
    children = [ada.post("/v1/jobs", json=spec).raise_for_status().json() for spec in ways_to_name(parent).values()]
    assert {(each["state"], each["reason"]) for each in children} == {("queued", f'waiting for {parent} ("first")')}
    attempt.offer = type(attempt.offer)("w-2", "idle", "cpu", 8, "p", 1, 60)
    stage.backend.workers.register(attempt.offer)
    assert stage.nothing_starts()

    stage.finish(MODEL | {"rows.csv": TABLE}, attempt=attempt)
    last = ada.get(f"/v1/jobs/{parent}/checkpoints/latest").json()["id"]
    assert sorted(each.job_id for each in place(stage.backend.database)) == sorted(each["id"] for each in children)
    for child in children[1:]:
        assert last in json.dumps(get(ada, child["id"])["spec"])
        given = ada.get(f"/v1/jobs/{child['id']}/spec").json()["given"]
        assert ada.post("/v1/jobs", json=given).raise_for_status().json()["spec"] == get(ada, child["id"])["spec"]
    assert "estimates" in stage.backend.jobs.get(children[-1]["id"]).needs


@on_sqlite
def test_a_parent_that_does_not_exist_and_one_that_may_not_be_seen_are_refused_alike_by_their_field(ada, user, stage):
    hers, bob = post(ada), user("bob")
    for job_id in (hers, "job-000000000000"):
        for field, spec in ways_to_name(job_id).items():
            assert refusal(bob, spec) == {field: f'no job "{job_id}"; give its id, as `paceline jobs` lists it'}
    assert "no pretrained model" in refusal(ada, ways_to_name(hers)["inputs.y.job"])["inputs.y.job"]
    assert not bob.get("/v1/jobs").json()["items"]


@on_sqlite
def test_a_pool_starts_no_worker_for_a_job_that_still_waits(ada, stage):
    parent, services = post(ada), stage.backend
    attempt = stage.start()
    post(ada, after=parent, resources={"devices": 2})
    services.worker_tokens.create("lab", [])
    report = PoolReport(pool=PoolInfo(id="a", name="lab", backend="slurm", max_workers=2, devices=2), pilots=[])

    def starts():
        services.pools.report(report, "lab")
        place(services.database)
        return services.pools.report(report, "lab").start

    assert starts() == 0
    stage.finish(attempt=attempt)
    assert starts() == 1


def test_a_failure_goes_down_the_chain_and_each_job_can_be_resumed_once_its_parent_has_been(ada, stage):
    first = post(ada, name="first")
    second = post(ada, warm_start=first)
    third = post(ada, after=second)
    stage.finish(outcome=Outcome.FAILED)  # with a checkpoint, which its child must not take for its result
    for child, parent in ((second, first), (third, second)):
        job = get(ada, child)
        assert (job["state"], job["error"]["kind"], job["attempt"]) == ("failed", "dependency", 0)
        assert parent in job["error"]["message"]
    assert first in ada.post(f"/v1/jobs/{second}/resume").json()["detail"]
    assert get(ada, post(ada, after=first))["error"]["kind"] == "dependency"
    assert first in ada.post("/v1/specs/check", json=WINE | {"after": first}).json()["warnings"][0]

    for job_id in (first, second):
        ada.post(f"/v1/jobs/{job_id}/resume").raise_for_status()
    assert get(ada, second)["reason"] == f'waiting for {first} ("first")'
    assert [stage.finish(files=None), stage.finish()] == [first, second]
    ada.post(f"/v1/jobs/{third}/resume").raise_for_status()
    assert stage.finish() == third


@on_sqlite
def test_a_child_waits_for_all_of_its_parents_also_while_it_or_they_are_paused_and_fails_if_one_is_cancelled(
    ada, stage
):
    parents = [post(ada, name=name) for name in "abcde"]
    child, other = post(ada, after=parents[:4]), post(ada, after=parents)
    assert get(ada, other)["reason"].endswith('("c") and 2 more')
    for job_id in (parents[3], child):
        ada.post(f"/v1/jobs/{job_id}/pause").raise_for_status()
    ada.post(f"/v1/jobs/{parents[4]}/cancel").raise_for_status()
    assert [stage.finish() for _ in range(3)] == parents[:3]
    assert "was cancelled" in get(ada, other)["error"]["message"]
    assert ada.post(f"/v1/jobs/{child}/resume").json()["reason"] == f'waiting for {parents[3]} ("d")'
    assert stage.nothing_starts()
    ada.post(f"/v1/jobs/{parents[3]}/resume").raise_for_status()
    assert [stage.finish(), stage.finish()] == [parents[3], child]


@on_sqlite
def test_a_checkpoint_that_is_named_by_its_id_or_whose_job_was_stopped_before_is_taken_at_once(ada, stage):
    parent = post(ada)
    stage.save(attempt := stage.start())
    saved = ada.get(f"/v1/jobs/{parent}/checkpoints/best").json()["id"]
    by_id = script(ada, inputs={"x": f"{parent}@{saved}"})
    attempt.claim.end(Outcome.FAILED, "out of time", "time_limit")
    going_on = post(ada, warm_start=parent)
    assert [stage.finish(), stage.finish()] == [by_id, going_on]


@on_sqlite
def test_what_a_submit_checks_of_data_is_checked_when_the_parent_has_made_it_and_before_any_device_is_held(ada, stage):
    parent = script(ada)
    asked = {"rows.csv": "label", "data": "lable", "row.csv": "label"}
    good, column, path = (
        post(ada, data={"train": {"job": parent, "path": at}, "target": y}) for at, y in asked.items()
    )
    model = script(ada, inputs={"m": {"job": parent, "format": "huggingface"}})
    stage.finish({"log.txt": b"first", "workdir/rows.csv": TABLE, "data/rows.csv": TABLE + b"3,a\n"})
    for job_id, said in ((column, '"label"'), (path, 'did you mean "rows.csv"'), (model, "save_pretrained")):
        job = get(ada, job_id)
        assert (job["attempt"], job["error"]["kind"], said in job["error"]["message"]) == (0, "data", True)
    assert get(ada, good)["spec"]["data"]["stream"] is False
    attempt = stage.start()
    assert (attempt.ticket.job_id, stage.read(attempt, "data.train")) == (good, {"rows.csv": TABLE})


def test_a_parent_cannot_be_deleted_while_a_child_needs_it_and_retention_spares_what_the_child_was_given(ada, stage):
    parent = post(ada, data={"train": (dataset := upload(ada).json()["id"])}, checkpoint={"keep_last": 1})
    child = script(ada, name="second", inputs={"x": parent})
    assert parent in ada.delete(f"/v1/datasets/{dataset}").json()["detail"]
    stage.finish()
    ada.post(f"/v1/jobs/{child}/pause").raise_for_status()
    assert f'paused job {child} ("second") needs {parent}' in ada.delete(f"/v1/jobs/{parent}").json()["detail"]

    ada.post(f"/v1/jobs/{parent}/resume", json={"epochs": 99}).raise_for_status()
    stage.save(attempt := stage.start(), {"later": b"other"}, step=4)
    stage.finish(None, attempt=attempt)
    assert [each["step"] for each in ada.get(f"/v1/jobs/{parent}/checkpoints").json()["items"]] == [4]
    garbage.collect(stage.backend.database, stage.backend.storage)
    ada.post(f"/v1/jobs/{child}/resume").raise_for_status()
    attempt = stage.start()
    assert stage.read(attempt, "inputs.x") == FILES
    assert not stage.backend.storage.folders(f"jobs/{child}")

    stage.finish(None, attempt=attempt)
    for job_id in (parent, child):
        assert ada.delete(f"/v1/jobs/{job_id}").status_code == 204
    garbage.collect(stage.backend.database, stage.backend.storage)
    assert not list(stage.backend.storage.files(lambda key: not key.startswith("jobs")))


@on_sqlite
def test_a_model_that_lacks_its_base_brings_each_one_below_it_and_keeps_them(ada, stage):
    base = (trainer := pretrained(ada))["network"]["pretrained"]
    first = post(ada, trainer=trainer | {"network": {"pretrained": base, "lora": 4}})
    second = post(ada, trainer=trainer | {"network": {"pretrained": first, "lora": 4}})
    script(ada, inputs={"m": {"job": second, "format": "huggingface"}})
    stage.finish(MODEL | {"which": b"first"})
    stage.finish(MODEL | {"which": b"second"})
    ada.delete(f"/v1/jobs/{first}").raise_for_status()
    garbage.collect(stage.backend.database, stage.backend.storage)
    attempt = stage.start()
    assert [stage.read(attempt, field)["which"] for field in ("inputs.m", "inputs.m.base")] == [b"second", b"first"]
    assert attempt.plane.input(attempt.ticket, "inputs.m.base.base").name == "base"
    stage.finish(None, attempt=attempt)
    assert second in ada.delete(f"/v1/datasets/{base}").json()["detail"]


@on_sqlite
@pytest.mark.parametrize("outcome", [Outcome.FINISHED, Outcome.FAILED])
def test_a_member_who_leaves_while_their_job_waits_gets_nothing_and_does_not_learn_how_it_ended(
    ada, user, stage, outcome
):
    bob = user("bob")
    ada.post("/v1/projects", json={"name": "team"}).raise_for_status()
    ada.put("/v1/projects/team/members/bob").raise_for_status()
    hers = post(ada, project="team")
    his = script(bob, inputs={"x": hers})
    ada.delete("/v1/projects/team/members/bob").raise_for_status()
    stage.finish(outcome=outcome)
    said = f"{hers} was deleted, or is no longer shared with bob"
    assert get(bob, his)["error"] == {"kind": "dependency", "message": said}
    assert ("ckpt-" in json.dumps(get(bob, his)), bob.post(f"/v1/jobs/{his}/resume").status_code) == (False, 409)
    assert stage.nothing_starts()


@on_sqlite
def test_a_sweep_waits_for_its_parent_can_be_resumed_after_it_and_stands_for_its_winner(ada, stage):
    parent = post(ada, name="first")
    sweep = ada.post("/v1/sweeps", json=WINE | SWEEP | {"warm_start": parent}).raise_for_status().json()
    assert (sweep["state"], sweep["reason"]) == ("queued", f'waiting for {parent} ("first")')
    child = post(ada, warm_start=sweep["id"])
    stage.finish(outcome=Outcome.FAILED)
    assert [get(ada, each)["error"]["kind"] for each in (sweep["id"], child)] == ["dependency"] * 2
    assert ada.post(f"/v1/sweeps/{sweep['id']}/resume").status_code == 409
    for path in (f"jobs/{parent}", f"sweeps/{sweep['id']}", f"jobs/{child}"):
        ada.post(f"/v1/{path}/resume").raise_for_status()
    assert (stage.finish(None), get(ada, sweep["id"])["spec"]["warm_start"]["checkpoint"][:5]) == (parent, "ckpt-")

    trials = []
    for loss in (0.9, 0.1):
        (attempt := stage.start()).epoch(1, 2, 0.5, {"val/loss": loss})
        trials.append(stage.finish(attempt=attempt))
    assert get(ada, child)["spec"]["warm_start"]["job"] == trials[1]
    reader = script(ada, inputs={"x": sweep["id"]})
    assert reader in ada.delete(f"/v1/sweeps/{sweep['id']}").json()["detail"]
    assert len(ada.get("/v1/jobs", params={"sweep": sweep["id"]}).json()["items"]) == 2


def test_releases_that_run_at_once_release_each_child_once(ada, stage):
    parent, services = post(ada), stage.backend
    children = [script(ada, inputs={"x": parent}) for _ in range(12)]
    stage.save(attempt := Running(services))
    attempt.claim.end(Outcome.FINISHED)

    def release(_):
        while release_due(services.database, services.jobs, services.sweeps, list):
            pass

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(release, range(4)))
    for child in children:
        kinds = [each["kind"] for each in ada.get(f"/v1/jobs/{child}/events").json()["items"]]
        assert kinds == ["submitted", "waiting", "released"]
