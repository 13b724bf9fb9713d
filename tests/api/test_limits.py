"""Each limit on a user holds, and names itself."""

from concurrent.futures import ThreadPoolExecutor

from paceline.states import Directive, Outcome
from paceline_control.scheduler.rounds import place
from paceline_control.store.contents import garbage
from tests.api.acting import CHECKPOINT_BYTES, FILES, WINE, Running, on_sqlite, post, upload


def usage(http):
    return http.get("/v1/me").json()["usage"]


def bytes_on_disk(backend):
    garbage.collect(backend.database, backend.storage)
    return sum(path.stat().st_size for path in (backend.settings.home / "objects").rglob("*") if path.is_file())


@on_sqlite
def test_a_spec_may_not_ask_for_more_devices_or_priority_than_the_limits_nor_may_a_resume(user):
    ada = user("ada", devices=2, priority=0)
    errors = ada.post("/v1/jobs?dry_run=true", json=WINE | {"priority": 1, "resources": {"devices": 3}}).json()[
        "errors"
    ]
    assert {each["field"]: each["message"] for each in errors} == {
        "resources.devices": "is 3, above ada's devices limit of 2",
        "priority": "is 1, above ada's priority limit of 0",
    }
    url = f"/v1/jobs/{post(ada, resources={'devices': 2})}"
    ada.post(f"{url}/pause")
    assert "devices limit of 2" in ada.post(f"{url}/resume", json={"devices": 3}).json()["detail"]


@on_sqlite
def test_jobs_wait_at_their_owners_limit_of_devices_and_while_it_is_disabled(http, user, backend):
    ada = user("ada", devices=1)
    _, second = post(ada), post(ada)
    Running(backend, devices=2)
    assert ada.get(f"/v1/jobs/{second}").json()["reason"] == "waiting within ada's devices limit of 1"
    assert usage(ada) == {"devices": 1, "queued_jobs": 1, "stored_bytes": 0}
    http.patch("/v1/users/ada", json={"disabled": True, "limits": {"devices": None}})
    assert not place(backend.database)
    assert http.get(f"/v1/jobs/{second}").json()["reason"] == "waiting, as the user ada is disabled"
    http.patch("/v1/users/ada", json={"disabled": False})
    assert [delivery.job_id for delivery in place(backend.database)] == [second]


def test_the_limit_of_queued_jobs_holds_against_a_race_and_a_resume(http, user):
    ada = user("ada", queued_jobs=2)
    paused = f"/v1/jobs/{post(ada)}"
    ada.post(f"{paused}/pause")
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda _: ada.post("/v1/jobs", json=WINE), range(8)))
    assert sorted(answer.status_code for answer in answers) == [201] * 2 + [429] * 6
    assert "ada's queued_jobs limit of 2" in ada.post(f"{paused}/resume").json()["detail"]
    assert post(http)


def test_the_limit_of_stored_bytes_holds_against_a_race_and_a_refused_upload_stores_nothing(user, backend):
    ada = user("ada", stored_bytes="2.5 kB")
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: upload(ada, content=bytes(1000)), range(6)))
    assert sorted(answer.status_code for answer in answers) == [201] * 2 + [403] * 4
    assert usage(ada)["stored_bytes"] == bytes_on_disk(backend) == 2000
    detail = upload(ada, content=bytes(501)).json()["detail"]
    assert "ada's stored_bytes limit of 2.5 KB, which leaves 500 B" in detail
    assert upload(ada, content=bytes(500)).status_code == 201
    assert ada.post("/v1/jobs", json=WINE).status_code == 403
    ada.delete("/v1/datasets/table")
    assert post(ada)


def test_checkpoints_count_for_as_long_as_they_are_kept_and_at_the_limit_a_job_pauses(user, backend):
    pinned = CHECKPOINT_BYTES - len(FILES["state.pt"])  # a warm start keeps only what it reads
    ada = user("ada", stored_bytes=pinned + 2 * CHECKPOINT_BYTES)
    first, job = post(ada, checkpoint={"keep_last": 2}), Running(backend)
    for step in (1, 2, 3):
        job.checkpoint(step)
    assert usage(ada)["stored_bytes"] == bytes_on_disk(backend) == 2 * CHECKPOINT_BYTES
    job.claim.end(Outcome.FINISHED)
    second, third = post(ada, warm_start=first), post(ada, warm_start=first)
    ada.delete(f"/v1/jobs/{first}")
    assert usage(ada)["stored_bytes"] == bytes_on_disk(backend) == pinned

    job = Running(backend)
    for step, order in ((1, Directive.RUN), (2, Directive.STOP)):
        job.checkpoint(step)
        assert backend.workers.renew(job.offer, draining=False) == {(second, 1): order}
    job.claim.end(Outcome.STOPPED)
    assert not place(backend.database)
    assert ada.get(f"/v1/jobs/{second}").json()["state"] == "paused"
    for told in (
        ada.get(f"/v1/jobs/{second}/events"),
        ada.post(f"/v1/jobs/{second}/resume"),
        ada.get(f"/v1/jobs/{third}"),
    ):
        assert "ada's stored_bytes limit of 3.9 KB is reached" in told.text
