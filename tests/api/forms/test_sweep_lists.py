"""The state in which users see a sweep, and how they find it."""

import random

import pytest

from paceline import Client
from paceline_control.scheduler.rounds import place
from paceline_control.sweeps.driver import advance
from tests.api.acting import WINE, Running, post


def post_sweep(http, **more):
    sweep = {"parameters": {"seed": [1, 2, 3]}, "search": "grid"}
    return http.post("/v1/sweeps", json=WINE | {"sweep": sweep} | more).raise_for_status().json()["id"]


def listed(http, **filters):
    return [each["id"] for each in http.get("/v1/overview", params=filters).raise_for_status().json()["items"]]


def test_a_sweep_is_queued_with_the_reason_until_one_of_its_jobs_runs(backend, ada, user):
    def seen(http, sweep_id):
        sweep = http.get(f"/v1/sweeps/{sweep_id}").json()
        assert listed(http) == listed(http, state=sweep["state"]) == [sweep_id]
        assert listed(http, state={"queued": "running", "running": "queued"}[sweep["state"]]) == []
        return sweep["state"], sweep["reason"], sweep["counts"], [each["state"] for each in sweep["trials"]]

    bob = user("bob", queued_jobs=0)
    hers, his = post_sweep(ada), post_sweep(bob)
    assert seen(ada, hers) == ("queued", None, {}, [])
    advance(backend.database, backend.jobs)
    state, reason, *_ = seen(bob, his)
    assert (state, "bob's queued_jobs limit of 0" in reason) == ("queued", True)
    place(backend.database)
    reason = ada.get("/v1/jobs").json()["items"][-1]["reason"]
    assert reason
    assert seen(ada, hers) == ("queued", reason, {"queued": 2}, ["queued", "queued"])
    Running(backend)
    assert seen(ada, hers) == ("running", None, {"running": 1, "queued": 1}, ["running", "queued"])


def test_a_search_finds_the_sweep_and_one_of_its_jobs_only_by_what_is_that_jobs_own(backend, http, ada, user):
    sweep, job = post_sweep(ada, name="first", tags=["grid"]), post(ada, name="alone", tags=["grid"])
    advance(backend.database, backend.jobs)
    trial = ada.get("/v1/jobs", params={"sweep": sweep}).json()["items"][0]["id"]
    assert listed(ada, search="first") == [sweep]
    ada.patch(f"/v1/sweeps/{sweep}", json={"name": "Größe 100%"})
    ada.patch(f"/v1/jobs/{trial}", json={"tags": ["grid", "keep"]})
    ada.post(f"/v1/jobs/{trial}/cancel")
    for search in ("GRÖSSE", "0%", sweep, sweep[8:16]):
        assert listed(ada, search=search) == [sweep]
    assert listed(ada, tag="grid") == listed(ada, kind="supervised") == [job, sweep]
    assert listed(ada, kind="sweep") == [sweep]
    assert listed(ada, tag="keep") == listed(ada, search=trial) == [trial]
    assert listed(ada, state="cancelled") == listed(ada, kind="script") == listed(ada, owner="admin") == []
    stranger = user("dee")
    assert listed(stranger) == listed(stranger, search=sweep) == listed(stranger, tag="keep") == []
    assert http.get("/v1/overview", headers={"Authorization": ""}).status_code == 401
    with Client(str(http.base_url), "the-token") as client:
        assert [each["id"] for each in client.sweeps(search="größe", tag="grid", state="queued")] == [sweep]
        assert client.sweeps(tag=["grid", "keep"]) == []
        assert [each["id"] for each in client.jobs(search="LONE")] == [job]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_the_pages_of_jobs_and_sweeps_hold_each_once_and_newest_first(http):
    makers = random.Random(0).sample([post] * 5 + [post_sweep] * 6, 11)
    made = [make(http) for make in makers][::-1]
    for limit in (1, 2, 4, 11):
        pages, cursor = [], {}
        while cursor is not None:
            page = http.get("/v1/overview", params={"limit": limit} | cursor).json()
            pages.append([each["id"] for each in page["items"]])
            cursor = page["next"] and {"cursor": page["next"]}
        assert pages == [made[at : at + limit] for at in range(0, 11, limit)]
