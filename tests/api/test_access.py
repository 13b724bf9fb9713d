"""Every route, called as the owner, a member, a former member, a stranger and with no token."""

import re
import threading

import pytest

from paceline.states import Outcome
from paceline_control.store.contents import inputs
from tests.api.acting import SECRET, TABLE, WINE, on_sqlite, post, pretrained, upload
from tests.harness.processes import until
from tests.harness.services import http_client

JOB, SWEEP, DATASET = "/v1/jobs/{job_id}", "/v1/sweeps/{sweep_id}", "/v1/datasets/{dataset_id}"
PROJECT, CHECKPOINT = "/v1/projects/{project}", f"{JOB}/checkpoints/{{which}}"
MODEL, CONNECTION = "/v1/models/{model}", f"{JOB}/connections/{{connection}}"
ROUTES = {
    "public": ["get /healthz", "get /readyz"],
    "own": [  # names nothing of another's, so it shows and changes only what the caller may
        *(f"{method} /v1/{name}" for method in ("get", "post") for name in ("jobs", "sweeps", "datasets", "projects")),
        *(f"post /v1/datasets/{name}" for name in ("code", "code/missing", "register")),
        *(f"get /v1/{name}" for name in ("me", "secrets", "channels", "workers", "pools", "trainers", "usage")),
        *(f"{method} /v1/secrets/{{name}}" for method in ("put", "delete")),
        *("post /v1/specs/check", "post /v1/chains", "get /v1/models", f"post {MODEL}/versions", "get /metrics"),
        "get /v1/workers/{worker}/system",
    ],
    "members": [
        *(f"get {path}" for path in (JOB, SWEEP, DATASET, PROJECT, CHECKPOINT, f"{SWEEP}/analysis")),
        *(f"get {JOB}/{name}" for name in ("spec", "metrics", "steps", "events", "logs", "attempts", "stream", "base")),
        *(
            f"get {JOB}/{name}"
            for name in ("artifacts", "artifacts/{name}", "checkpoints", "predictions", "predictions.csv")
        ),
        f"get {JOB}/system",
        *(f"get {CHECKPOINT}/{name}" for name in ("archive", "files/{name}")),
        *(f"get {path}" for path in (f"{JOB}/lineage", f"{DATASET}/files", f"{DATASET}/archive", MODEL)),
        *(f"get {MODEL}/{name}" for name in ("versions", "versions/{version}", "history")),
        f"post {PROJECT}/share",
    ],
    "members change": [f"{method} {MODEL}/aliases/{{alias}}" for method in ("put", "delete")],
    "owner": [  # in an order in which the owner's own calls leave the later ones something to act on
        *(f"patch {MODEL}", f"delete {MODEL}/versions/{{version}}", f"delete {MODEL}"),
        *(f"patch {path}" for path in (JOB, SWEEP, DATASET)),
        *(f"post {path}/{verb}" for path in (JOB, SWEEP) for verb in ("pause", "resume", "cancel")),
        *(f"{method} {PROJECT}/members/{{user}}" for method in ("put", "delete")),
        *(f"delete {path}" for path in (JOB, SWEEP, DATASET, PROJECT)),
    ],
    "inside": [  # as the owner's, but they need a worker to answer
        *(f"get {JOB}/stacks", f"post {JOB}/exec", f"post {JOB}/forward", f"delete {CONNECTION}"),
        *(f"post {CONNECTION}/{verb}" for verb in ("send", "receive")),
    ],
    "administrator": [
        *("get /v1/users", "post /v1/users", "get /v1/users/{user}", "patch /v1/users/{user}"),
        *("post /v1/users/{user}/token", "post /v1/workers/{worker}/drain", "post /v1/workers/{worker}/undrain"),
        *("put /v1/channels/{channel}", "delete /v1/channels/{channel}", "post /v1/channels/{channel}/test"),
        *("post /v1/channels", "put /v1/backups/{backup}", "get /v1/worker-tokens", "post /v1/worker-tokens"),
        "delete /v1/worker-tokens/{name}",
    ],
}


@pytest.fixture
def team(ada, hers, user):
    """All of ada's things are in her project, which bob is in, and which cy was in."""
    others = {"member": user("bob"), "former": user("cy"), "stranger": user("dee")}
    ada.post("/v1/projects", json={"name": "team"}).raise_for_status()
    for path in (JOB, SWEEP, DATASET):
        ada.patch(path.format(**hers), json={"project": "team"}).raise_for_status()
    for name in ("bob", "cy"):
        ada.put(f"/v1/projects/team/members/{name}").raise_for_status()
    assert others["former"].get(JOB.format(**hers)).status_code == 200
    ada.delete("/v1/projects/team/members/cy").raise_for_status()
    return others


def call(client, route, names):
    method, path = route.split()
    url = path.format(name="curves.json" if "artifacts" in path else "manifest.json", **names)
    bodies = {"share": {"ids": []}, "{alias}": {"version": 1}}
    body = {"project": "team"} if method == "patch" else bodies.get(path.rpartition("/")[2])
    with client.stream(method, url, json=body) as answer:
        return answer.status_code, "" if "event-stream" in answer.headers.get(
            "content-type", ""
        ) else answer.read().decode("latin-1")


@pytest.mark.parametrize("trainer", [pretrained], indirect=True)
def test_every_route_answers_each_kind_of_caller_as_it_should(http, ada, hers, team):
    documented = [
        f"{method} {path}" for path, item in http.get("/openapi.json").json()["paths"].items() for method in item
    ]
    assert sorted(documented) == sorted(route for routes in ROUTES.values() for route in routes)
    hers |= {"model": SECRET, "version": 1, "alias": "production", "connection": "1.w-1.1"}
    ada.post(f"/v1/models/{SECRET}/versions", json={"job": hers["job_id"]}).raise_for_status()

    def everything():
        workers = [each["draining"] for each in http.get("/v1/workers").json()["items"]]
        return workers, [ada.get(f"/v1/{path}").json() for path in ("me", "jobs", "sweeps", "datasets", "projects")]

    absent = hers | {
        f"{kind}_id": f"{word}-000000000000" for kind, word in (("job",) * 2, ("sweep",) * 2, ("dataset", "ds"))
    }
    absent |= {"project": "none", "model": "none"}
    telling = re.compile("|".join([SECRET, hers["job_id"], hers["sweep_id"], hers["dataset_id"], '"ada"', '"team"']))
    before = everything()
    with http_client(http.base_url, "") as anonymous:
        del anonymous.headers["Authorization"]
        for kind, route in ((kind, route) for kind, routes in ROUTES.items() for route in routes):
            let_in = 409 if "predictions" in route else 200  # her job trains
            assert (call(anonymous, route, hers)[0] == 401) == (kind != "public"), route
            if kind in ("members", "owner", "inside", "administrator"):
                assert call(team["member"], route, hers)[0] == (let_in if kind == "members" else 403), route
            if kind == "members change":
                assert call(team["member"], route, hers)[0] in (200, 204), route
            if kind == "members":
                assert [call(each, route, hers)[0] for each in (ada, http)] == [let_in, let_in], route
            for outsider in (team["former"], team["stranger"]):
                status, text = call(outsider, route, hers)
                if kind in ("members", "members change", "owner", "inside"):  # just as if there were no such thing
                    masked = re.sub(
                        r"(job|sweep|ds)-\w{12}", r"\1-000000000000", re.sub(f"team|{SECRET}", "none", text)
                    )
                    assert (status, masked) == (404, call(outsider, route, absent)[1]), route
                else:
                    assert (status == 403, telling.search(text)) == (kind == "administrator", None), route
    assert everything() == before
    assert {call(ada, route, hers)[0] for route in ROUTES["administrator"]} == {403}
    assert {call(ada, route, hers | {"user": "dee"})[0] for route in ROUTES["owner"]} <= {200, 204, 409}


def test_lists_show_a_member_what_is_in_the_project_and_nothing_else_of_its_owner(http, ada, hers, team):
    private = post(ada, name="private"), upload(ada, name="private").json()["id"]

    def listed(client, **filters):
        answers = [client.get(f"/v1/{path}", params=filters).json()["items"] for path in ("jobs", "sweeps", "datasets")]
        held = [share["job_id"] for each in client.get("/v1/workers").json()["items"] for share in each["jobs"]]
        return {each["id"] for items in answers for each in items} | set(held)

    shared = {hers["job_id"], hers["sweep_id"], hers["dataset_id"]}
    assert listed(team["member"]) == listed(ada, project="team") == shared
    assert listed(ada) == listed(http) == {*shared, *private}
    for filters in ({}, {"project": "team"}, {"owner": "ada"}, {"search": hers["job_id"]}):
        assert listed(team["former"], **filters) == listed(team["stranger"], **filters) == set()
    assert ada.delete("/v1/projects/team").status_code == 204
    team["member"].post("/v1/projects", json={"name": "team"}).raise_for_status()
    assert (listed(team["member"]), ada.get(JOB.format(**hers)).json()["project"]) == (set(), None)


def test_a_member_builds_on_the_projects_work_until_removed_and_never_gets_its_secrets(ada, hers, team, backend):
    bob, backend.jobs._allow_user_code = team["member"], True
    building = WINE | {"data": {"train": SECRET}, "project": "team", "warm_start": hers["job_id"]}
    made = bob.post("/v1/jobs", json=building).raise_for_status().json()
    assert (made["owner"], made["spec"]["data"]["train"]) == ("bob", hers["dataset_id"])
    assert ada.get(f"/v1/jobs/{made['id']}").json()["spec"]["project"] == "team"
    assert ada.post(f"/v1/jobs/{made['id']}/cancel").status_code == 403  # though she owns the project
    assert "no dataset" in bob.post("/v1/jobs", json=building | {"project": None}).json()["detail"]

    ada.put("/v1/secrets/KEY", json={"value": "hers"}).raise_for_status()
    script = ada.post("/v1/jobs", json={"command": "true", "secrets": ["KEY"], "project": "team"}).json()["id"]
    clone = bob.post("/v1/jobs", json=bob.get(f"/v1/jobs/{script}/spec").json()["given"])
    assert (clone.status_code, clone.json()["errors"][0]["field"]) == (422, "secrets")

    bob.post(f"/v1/jobs/{made['id']}/pause").raise_for_status()

    def a_worker_gets_it():
        with backend.database.read() as session:
            return bool(inputs.find(session, made["id"], "data.train"))

    assert a_worker_gets_it()
    bob.delete("/v1/projects/team/members/bob").raise_for_status()
    assert not a_worker_gets_it()
    assert "no longer shared" in bob.post(f"/v1/jobs/{made['id']}/resume").json()["detail"]
    for field in ("project", "data", "warm_start"):
        (error,) = bob.post("/v1/jobs", json=WINE | {field: made["spec"][field]}).json()["errors"]
        assert error["field"].startswith(field)
    refused = bob.post("/v1/datasets", data={"name": "t", "project": "team"}, files=[("file", ("t.npz", TABLE))])
    assert (refused.status_code, bob.get("/v1/datasets").json()["items"]) == (422, [])


@on_sqlite
def test_two_members_datasets_of_one_name_are_never_taken_for_each_other(ada, team, user):
    team["member"].post("/v1/datasets", data={"name": SECRET, "project": "team"}, files=[("file", ("t.npz", TABLE))])
    ada.put("/v1/projects/team/members/dee").raise_for_status()
    refused = team["stranger"].post("/v1/jobs", json=WINE | {"data": {"train": SECRET}, "project": "team"})
    assert "several datasets" in refused.json()["detail"]


@on_sqlite
def test_removing_a_member_ends_their_streams_and_long_polls(http, ada, hers, team):
    bob, path, ends = team["member"], JOB.format(**hers), []
    asks = [lambda: bob.get(path, params={"wait": 100}).status_code, lambda: bob.get(f"{path}/stream").text]
    threads = [threading.Thread(target=lambda ask=ask: ends.append(ask())) for ask in asks]
    for thread in threads:
        thread.start()
    until(lambda: re.search(r"^paceline_\w*streams\w* 2", http.get("/metrics").text, re.MULTILINE))
    ada.delete("/v1/projects/team/members/bob")
    until(lambda: len(ends) == 2, 10)
    hers["job"].claim.end(Outcome.FINISHED)
    assert (404 in ends, any("event: end" in str(each) for each in ends)) == (True, False)
