"""What a job named while its owner was a member is neither kept for it nor given to it afterwards."""

import pytest

from paceline.states import Outcome
from tests.api.acting import Running, on_sqlite, post, pretrained, upload


@pytest.fixture
def bob(ada, user):
    bob = user("bob")
    ada.post("/v1/projects", json={"name": "team"}).raise_for_status()
    ada.put("/v1/projects/team/members/bob").raise_for_status()
    return bob


def shared(ada, dataset_id):
    return ada.patch(f"/v1/datasets/{dataset_id}", json={"project": "team"}).raise_for_status().json()["id"]


@pytest.mark.parametrize("state", ["queued", "paused", "running"])
def test_his_job_keeps_her_from_deleting_her_dataset_only_while_he_is_a_member(ada, bob, backend, state):
    dataset = shared(ada, upload(ada).json()["id"])
    job_id = post(bob, data={"train": dataset})
    {"queued": list, "paused": lambda: backend.jobs.pause(job_id), "running": lambda: Running(backend)}[state]()
    assert f"the {state} job" in ada.delete(f"/v1/datasets/{dataset}").json()["detail"]
    ada.delete("/v1/projects/team/members/bob").raise_for_status()
    assert ada.delete(f"/v1/datasets/{dataset}").status_code == 204


@on_sqlite
def test_his_job_neither_keeps_her_base_model_nor_lets_him_download_it(ada, bob):
    base = shared(ada, (trainer := pretrained(ada))["network"]["pretrained"])
    job_id = post(bob, trainer=trainer, data={"train": upload(bob).json()["id"]})
    assert (bob.get(f"/v1/jobs/{job_id}/base").status_code, ada.delete(f"/v1/datasets/{base}").status_code) == (
        200,
        409,
    )
    ada.delete("/v1/projects/team/members/bob").raise_for_status()
    assert (bob.get(f"/v1/jobs/{job_id}/base").status_code, ada.delete(f"/v1/datasets/{base}").status_code) == (
        404,
        204,
    )


@on_sqlite
@pytest.mark.parametrize("deleted", [False, True])
@pytest.mark.parametrize("removed", [False, True])
def test_his_queued_job_is_handed_her_checkpoint_only_if_he_was_not_removed(ada, bob, backend, removed, deleted):
    hers = post(ada, project="team")
    (attempt := Running(backend)).checkpoint()
    attempt.claim.end(Outcome.FINISHED)
    post(bob, warm_start=hers)
    if removed:
        ada.delete("/v1/projects/team/members/bob").raise_for_status()
    if deleted:
        ada.delete(f"/v1/jobs/{hers}").raise_for_status()
    his = Running(backend)
    assert (his.plane.input(his.ticket, "warm_start") is None) == removed
