import re
import threading

import pytest
import yaml

from paceline.spec import KINDS
from tests.api.acting import WINE, on_sqlite

FIELDS = (
    "id name owner project tags spec kind decided sweep state reason attempt workers ranks exact progress metrics "
    "best_metrics packages tracker_runs image_digest error warnings created_at started_at finished_at modes"
)


@on_sqlite
def test_every_route_but_the_health_checks_needs_a_token_and_an_unknown_id_is_not_found(http):
    routes = [(method, path) for path, item in http.get("/openapi.json").json()["paths"].items() for method in item]
    assert len(routes) > 20
    for method, path in routes:
        url = re.sub(r"{\w+}", "nothing", path)
        for header in ("", "Bearer wrong", "Basic the-token", "Bearer thé-token".encode()):
            status = http.request(method, url, headers={"Authorization": header}).status_code
            assert status == (401 if path not in ("/healthz", "/readyz") else 200), (method, path)
        makes_it = method == "put" or (method, path) == ("post", "/v1/models/{model}/versions")
        if "{" in path and not makes_it:
            moves_it = path.endswith(("{dataset_id}", "{model}"))
            answer = http.request(method, url, json={"project": None} if moves_it else None)
            assert (answer.status_code, answer.headers["content-type"]) == (404, "application/problem+json"), path
            assert http.request(method, url.replace("nothing", "a%00b")).status_code == 400


@on_sqlite
@pytest.mark.parametrize(
    ("field", "value"),
    [("network", "nets:build"), ("environment", "this:World-v0"), ("environment_args", {"xml_file": "/etc/robot.xml"})],
)
def test_own_code_is_refused_at_submit_unless_the_operator_allows_it(http, field, value):
    spec = WINE if field == "network" else {"trainer": {"kind": "off_policy", "environment": "Ant-v5"}}
    answer = http.post("/v1/jobs", json=spec | {"trainer": spec["trainer"] | {field: value}})
    (error,) = answer.json()["errors"]
    assert (error["field"], "PACELINE_ALLOW_USER_CODE" in error["message"]) == (f"trainer.{field}", True)


def test_a_new_job_has_the_fields_of_the_contract(http):
    answer = http.post("/v1/jobs", json=WINE)
    job = answer.json()
    assert answer.status_code == 201
    assert list(job) == FIELDS.split()
    assert (job["state"], job["attempt"], job["workers"], job["progress"]["step"]) == ("queued", 0, [], 0)
    assert http.get(answer.headers["Location"]).json() == job


@on_sqlite
def test_a_dry_run_answers_with_the_spec_as_it_would_be_stored_and_stores_nothing(http):
    answer = http.post("/v1/jobs?dry_run=true", content=yaml.dump(WINE), headers={"Content-Type": "application/yaml"})
    assert (answer.status_code, http.get("/v1/jobs").json()) == (200, {"items": [], "next": None})
    assert answer.json() == http.post("/v1/jobs", json=WINE).json()["spec"]


@on_sqlite
def test_the_examples_on_the_openapi_page_work_as_they_stand(http):
    document = http.get("/openapi.json")
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', document.text)) <= set(
        document.json()["components"]["schemas"]
    )

    def examples(path):
        content = document.json()["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        return [example["value"] for example in content["examples"].values()]

    for spec, changes in zip(examples("/v1/jobs"), examples("/v1/jobs/{job_id}/resume"), strict=True):
        url = http.post("/v1/jobs", json=spec).headers["Location"]
        http.post(f"{url}/pause")
        assert http.post(f"{url}/resume", json=changes).json()["state"] == "queued"
    assert "://" not in "".join(re.findall(r'(?:src|href)="([^"]*)"', http.get("/docs").text))


def test_an_idempotency_key_gives_the_same_job_and_refuses_another_spec(http):
    first, again, other = (
        http.post("/v1/jobs", json=spec, headers={"Idempotency-Key": "k"}) for spec in (WINE, WINE, WINE | {"seed": 1})
    )
    assert first.json()["id"] == again.json()["id"]
    assert other.status_code == 409
    assert len(http.get("/v1/jobs").json()["items"]) == 1


@on_sqlite
def test_a_wrong_spec_is_a_problem_document_that_names_each_field(http):
    body = '{"trainer": {"kind": "supervised"}, "data": {"train": "a"}, "epoch": 1, "optimizer": {"lr": NaN}}'
    answer = http.post("/v1/jobs", content=body, headers={"Content-Type": "application/json"})
    assert (answer.status_code, answer.headers["content-type"]) == (422, "application/problem+json")
    assert {each["field"] for each in answer.json()["errors"]} == {"epoch", "optimizer.lr"}
    for name, hint in (("builtin:wines", '"builtin:wine"'), ("wine", '"builtin:wine"'), ("mine", "upload it")):
        (error,) = http.post("/v1/jobs", json=WINE | {"data": {"train": name}}).json()["errors"]
        assert error["field"] == "data.train"
        assert hint in error["message"]
    assert http.get("/v1/jobs?limit=0").json()["errors"][0]["field"] == "limit"


@pytest.mark.parametrize("streamed", [False, True])
@on_sqlite
def test_a_body_over_one_mebibyte_is_refused(http, streamed):
    body = b" " * (2**20 + 1)
    assert http.post("/v1/jobs", content=iter([body]) if streamed else body).status_code == 413


def test_a_full_queue_refuses_a_job_and_names_its_limit(http):
    answers = [http.post("/v1/jobs", json=WINE) for _ in range(6)]
    assert [answer.status_code for answer in answers] == [201] * 5 + [429]
    assert "limit of 5 jobs" in answers[-1].json()["detail"]


def test_jobs_are_listed_newest_first_in_pages_and_by_filter(http):
    names = ["a", "b", "a", "x' OR '1'='1", "%"]
    ids = [http.post("/v1/jobs", json=WINE | {"name": name}).json()["id"] for name in names]
    http.post(f"/v1/jobs/{ids[0]}/cancel")

    def listed(**parameters):
        page = http.get("/v1/jobs", params=parameters).json()
        return [job["id"] for job in page["items"]] + (
            listed(**parameters | {"cursor": page["next"]}) if page["next"] else []
        )

    assert listed(limit=2) == listed(kind="supervised") == ids[::-1]
    assert listed(name="a", state="queued") == [ids[2]]
    assert (listed(name=names[3]), listed(name="%"), listed(kind="gan")) == ([ids[3]], [ids[4]], [])


def test_a_long_poll_answers_when_the_job_ends_or_when_the_time_is_up(http, backend):
    job_id = http.post("/v1/jobs", json=WINE).json()["id"]
    assert http.get(f"/v1/jobs/{job_id}?wait=0.1").json()["state"] == "queued"
    threading.Timer(0.3, backend.jobs.cancel, [job_id]).start()
    assert http.get(f"/v1/jobs/{job_id}?wait=3000").json()["state"] == "cancelled"


def test_a_move_that_the_state_forbids_is_a_conflict(http):
    url = http.post("/v1/jobs", json=WINE).headers["Location"]
    moves = [("resume", 409), ("pause", 200), ("pause", 409), ("resume", 200), ("cancel", 200), ("cancel", 409)]
    assert http.delete(url).status_code == 409
    assert [(move, http.post(f"{url}/{move}").status_code) for move, _ in moves] == moves
    assert http.post(f"{url}/resume", json={"epoch": 3}).status_code == 422
    assert (http.delete(url).status_code, http.get(url).status_code) == (204, 404)


@on_sqlite
def test_each_trainer_is_listed_with_its_schema(http):
    trainers = http.get("/v1/trainers").json()["items"]
    assert [each["schema"]["properties"]["kind"]["const"] for each in trainers] == list(KINDS)
