"""Users, and that none can see or touch another's work."""

import hashlib
import re
from pathlib import Path

from paceline.states import Outcome
from paceline_control.scheduler.rounds import place
from tests.api.acting import SECRET, TABLE, WINE, on_sqlite, post, upload


def test_a_spec_cannot_name_another_users_dataset_or_checkpoint(http, ada, hers, user):
    bob, job_id = user("bob"), hers["job_id"]

    def refusal(**spec):
        answers = [bob.post("/v1/jobs", json=WINE | spec, params={"dry_run": dry}) for dry in (True, False)]
        assert [answer.status_code for answer in answers] == [422, 422]
        return answers[0].json()["detail"]

    for reference in (hers["dataset_id"], SECRET, SECRET + "s"):
        for role in ("train", "validation", "test"):
            detail = refusal(data=WINE["data"] | {role: reference})
            advice = "it was deleted, or is not shared with you" if reference.startswith("ds-") else "upload it first"
            assert detail.partition(". ")[0] == f'data.{role}: no dataset "{reference}"; {advice}'
    assert refusal(warm_start=job_id).startswith(f'warm_start.job: no job "{job_id}"')

    # Once its job is deleted, a checkpoint lives on in the pins of the jobs that began from it.
    hers["job"].claim.end(Outcome.FINISHED)
    pinned = ada.get(f"/v1/jobs/{post(ada, warm_start=job_id)}").json()["spec"]["warm_start"]
    assert ada.delete(f"/v1/jobs/{job_id}").status_code == 204
    assert refusal(warm_start=pinned).startswith(f'warm_start.job: no job "{job_id}"')
    assert post(ada, warm_start=pinned) != post(http, warm_start=pinned)


@on_sqlite
def test_a_data_root_that_holds_the_services_own_files_does_not_open_them(hers, user, backend, tmp_path):
    bob = user("bob")
    backend.settings.data_roots = [str(tmp_path)]
    (tmp_path / "public").mkdir()
    (tmp_path / "public/table.npz").write_bytes(TABLE)
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/table.npz").symlink_to(tmp_path / f"objects/datasets/{hers['dataset_id']}/0")

    def register(folder):
        return bob.post("/v1/datasets/register", json={"name": "found", "source": str(tmp_path / folder)})

    for folder in ("", "objects", "objects/datasets", f"objects/jobs/{hers['job_id']}", "cache", "linked"):
        assert "the service's own files" in register(folder).json()["detail"], folder
    assert register("public").status_code == 201


@on_sqlite
def test_names_of_datasets_and_idempotency_keys_are_each_users_own(http, ada):
    first, second = (upload(each).json() for each in (http, ada))
    assert (first["version"], second["version"]) == (1, 1)
    spec, key = WINE | {"data": {"train": "table"}}, {"Idempotency-Key": "k"}
    jobs = [each.post("/v1/jobs", json=spec, headers=key).json() for each in (http, ada)]
    assert [job["spec"]["data"]["train"] for job in jobs] == [first["id"], second["id"]]


@on_sqlite
def test_what_another_users_job_does_to_hers_is_told_without_its_name(http, ada, hers, backend):
    urgent = post(http, name="private", priority=1, data={"train": hers["dataset_id"]})
    place(backend.database)
    story = ada.get(f"/v1/jobs/{hers['job_id']}/events").text
    assert ("Making room for another user's job" in story, urgent in story) == (True, False)
    ada.post(f"/v1/jobs/{hers['job_id']}/cancel")
    hers["job"].claim.end(Outcome.STOPPED)
    detail = ada.delete(f"/v1/datasets/{SECRET}").json()["detail"]
    assert detail == f"the queued job {urgent} of the administrator uses this dataset"


@on_sqlite
def test_a_token_is_stored_only_as_its_hash_and_works_until_it_is_replaced_or_disabled(http, backend):
    def status(token):
        return http.get("/v1/me", headers={"Authorization": f"Bearer {token}"}).status_code

    made = http.post("/v1/users", json={"name": "José Ruiz"})
    old, url = made.json()["token"], "/v1/users/José Ruiz"
    assert (made.status_code, made.json()["name"], status(old)) == (201, "José Ruiz", 200)
    stored = b"".join(path.read_bytes() for path in Path(backend.settings.home).glob("paceline.db*"))
    digest = hashlib.sha256(old.encode()).hexdigest()
    assert (digest.encode() in stored, old.encode() in stored, status(digest)) == (True, False, 401)
    assert not re.search(f"{old}|{digest}", http.get("/v1/users").text + http.get(url).text)

    new = http.post(f"{url}/token").json()["token"]
    assert (status(old), status(new)) == (401, 200)
    assert (http.patch(url, json={"disabled": True}).json()["disabled"], status(new)) == (True, 401)
    assert (http.patch(url, json={"limits": {"devices": 1}}).status_code, status(new)) == (200, 401)
    assert (http.patch(url, json={"disabled": False}).json()["limits"]["devices"], status(new)) == (1, 200)


@on_sqlite
def test_a_wrong_user_is_refused_and_the_administrator_cannot_be_locked_out(http, ada):
    for name, status in {"Ada": 409, "ADMIN": 409, "": 422, "a/b": 422, "..": 422, "<b>": 422, "x" * 65: 422}.items():
        assert http.post("/v1/users", json={"name": name}).status_code == status, name
    for limits in ({"devices": -1}, {"device": 1}, {"stored_bytes": "lots"}, {"stored_bytes": -1}, {"priority": True}):
        (error,) = http.patch("/v1/users/ada", json={"limits": limits}).json()["errors"]
        assert error["field"] == f"limits.{next(iter(limits))}"
    assert http.patch("/v1/users/admin", json={"disabled": True}).status_code == 409
    assert http.post("/v1/users/admin/token").status_code == 409
    assert ada.post("/v1/users", json={"name": "eve"}).status_code == 403
    listed = http.get("/v1/users").json()["items"]
    assert [(each["name"], each["admin"]) for each in listed] == [("admin", True), ("ada", False)]
