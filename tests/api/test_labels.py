"""Names, tags, search, the spec as it was given, and the check of a spec."""

import socket

from hypothesis import given
from hypothesis import strategies as st

from paceline.plane.records import DecisionsReport
from paceline.states import Outcome
from paceline_control.store.queue.labels import folded
from paceline_control.sweeps.driver import advance
from tests.api.acting import TABLE, WINE, Running, on_sqlite, post, upload
from tests.harness.processes import until

FP32 = DecisionsReport(decided={"precision": {"value": "fp32", "reason": "a CPU"}})


def found(http, **filters):
    return [each["id"] for each in http.get("/v1/jobs", params=filters).raise_for_status().json()["items"]]


def test_a_job_is_found_by_its_tags_and_keeps_a_new_name_when_its_worker_decides_a_value(http, backend):
    first, second = post(http, name="old", tags=["a", "50%", "a"]), post(http, tags="a")
    assert [found(http, tag=each) for each in ("a", ["a", "50%"], "5%", "A")] == [[second, first], [first], [], []]
    job, url = Running(backend), f"/v1/jobs/{first}"
    assert http.patch(url, json={"name": "new", "tags": ["b"]}).json()["spec"]["tags"] == ["b"]
    job.report(FP32)
    changed = http.get(url).json()
    assert [changed["name"], changed["spec"]["name"], changed["tags"], changed["project"]] == [
        "new",
        "new",
        ["b"],
        None,
    ]
    assert [found(http, **each) for each in ({"tag": "a"}, {"tag": "b"}, {"name": "new"})] == [
        [second],
        [first],
        [first],
    ]
    for wrong in (
        {"name": ""},
        {"name": None},
        {"tags": list(map(str, range(51)))},
        {"project": "no"},
        {"priority": 1},
    ):
        assert http.patch(url, json=wrong).json()["errors"][0]["field"] == next(iter(wrong))
    assert http.patch(url, json={}).json()["name"] == "new"


def test_a_sweeps_jobs_have_its_project_and_tags_and_move_with_it(http, backend):
    http.post("/v1/projects", json={"name": "p"})
    spec = WINE | {"project": "p", "tags": ["a"], "sweep": {"parameters": {"seed": [1, 2]}, "search": "grid"}}
    sweep = http.post("/v1/sweeps", json=spec).json()
    advance(backend.database, backend.jobs)
    assert len(jobs := found(http, project="p", tag="a")) == 2
    assert http.patch(f"/v1/jobs/{jobs[0]}", json={"project": None}).status_code == 409
    http.patch(f"/v1/sweeps/{sweep['id']}", json={"project": None, "tags": ["b"]}).raise_for_status()
    assert (found(http, project="p"), found(http, tag="a"), found(http, tag="b")) == ([], [], jobs)
    assert http.post("/v1/sweeps", json=spec | {"sweep": {"parameters": {"project": ["p"]}}}).status_code == 422


def test_a_search_finds_a_name_in_any_case_of_any_script_and_a_part_of_an_id(http):
    umlaut, other = post(http, name="über die Straße"), post(http, name="Σοφία_1")
    for search in ("Ü", "U\u0308BER", "STRASSE", umlaut[6:12], umlaut[:12].upper(), f" {umlaut} "):
        assert found(http, search=search) == [umlaut], search
    assert [found(http, search=each) for each in ("ΣΟΦ", "_", "%", "j")] == [[other], [other], [], []]


@given(st.text(st.characters(categories=["Lu", "Ll"], max_codepoint=0x52F, exclude_characters="\u0131")))
def test_a_name_in_capitals_folds_to_the_same(name):
    assert folded(folded(name.upper())) == folded(folded(name))


@on_sqlite
def test_the_given_spec_has_what_its_author_wrote_and_later_changed(http, backend):
    dataset = upload(http).json()["id"]
    job_id = post(http, data="table", optimizer="SGD", tags=["a"])
    job = Running(backend)
    job.report(FP32)
    job.claim.end(Outcome.FAILED, "no", "data")
    http.post(f"/v1/jobs/{job_id}/resume", json={"epochs": 3, "devices": 1}).raise_for_status()
    spec = http.get(f"/v1/jobs/{job_id}/spec").json()
    changes = {"data": {"train": dataset}, "epochs": 3, "resources": {"devices": 1}}
    assert spec["given"] == WINE | {"name": "supervised", "optimizer": "SGD", "tags": ["a"]} | changes
    assert (spec["filled"]["precision"], spec["filled"]["optimizer"]["name"]) == ("auto", "SGD")


@on_sqlite
def test_a_check_warns_of_a_limit_of_unreadable_data_and_of_too_few_devices(http, user, backend):
    def warnings(**spec):
        return ada.post("/v1/specs/check", json=WINE | spec).raise_for_status().json()["warnings"]

    ada = user("ada", queued_jobs=1)
    assert warnings() == ["It would wait, as no worker offers a device. Connect or undrain one."]
    post(http)
    Running(backend, devices=2)
    assert warnings(resources={"devices": 2}) == warnings(sweep={"parameters": {"seed": [1]}}) == []
    assert "the most available is 2. Set resources.devices to 2" in warnings(resources={"devices": 3})[0]
    assert "no worker offers a cuda device" in warnings(resources={"accelerator": "cuda"})[0]
    upload(ada, "broken", "broken.npz", TABLE[:-30]).raise_for_status()
    assert warnings(data="broken")[0].startswith("data.train cannot be read")
    post(ada)
    assert "queued_jobs limit of 1" in warnings()[0]
    assert len(found(ada)) == 1


@on_sqlite
def test_an_upload_whose_sender_leaves_while_it_is_stored_is_not_kept(http, backend, monkeypatch):
    request = http.build_request("POST", "/v1/datasets", data={"name": "t"}, files=[("file", ("t.npz", TABLE))])
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    add, stored = backend.datasets.add, []

    def add_after_it_has_left(*arguments):
        sender.close()
        stored.append(add(*arguments))
        return stored[0]

    monkeypatch.setattr(backend.datasets, "add", add_after_it_has_left)
    sender = socket.create_connection((http.base_url.host, http.base_url.port))
    sender.sendall(f"POST /v1/datasets HTTP/1.1\r\n{head}\r\n".encode() + request.read())
    until(lambda: stored and http.get(f"/v1/datasets/{stored[0].id}").status_code == 404, 20)
