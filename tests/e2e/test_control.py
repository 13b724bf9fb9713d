"""Pause, resume, cancel, time limits and preemption."""

import psutil
import pytest

from paceline.client import ApiError
from tests.e2e.specs import HOLD, STEPS_AN_EPOCH, TOTAL, WINE, digits, held_job, kinds, story, undisturbed
from tests.harness.processes import is_alive, until
from tests.harness.results import result_of, succeed, train
from tests.harness.scripts import Script


def test_a_paused_job_frees_its_devices_and_goes_on_without_repeating_a_step(client, tmp_path):
    expected = undisturbed(client, 2)
    job, script = held_job(client, tmp_path, devices=2)

    assert client.pause(job["id"])["state"] == "stopping"
    paused = client.wait(job["id"], 30)

    assert (paused["state"], paused["progress"]["step"]) == ("paused", HOLD + 1)
    assert client.workers()[0]["free_devices"] == 2
    succeed(client, client.resume(job["id"])["id"])
    assert result_of(client, job["id"]) == expected
    assert script.steps() == list(range(TOTAL))
    assert [each["first_step"] for each in client.attempts(job["id"])] == [0, HOLD + 1]


def test_an_urgent_job_preempts_only_what_it_must_and_the_victim_ends_with_the_same_bits(client, tmp_path):
    expected = undisturbed(client)
    victim, script = held_job(client, tmp_path, priority=-1)
    bystander, _ = held_job(client, tmp_path)

    urgent = train(client, WINE | {"priority": 5})

    succeed(client, victim["id"])
    assert result_of(client, victim["id"]) == expected
    assert script.steps() == list(range(TOTAL))
    assert [each["first_step"] for each in client.attempts(victim["id"])] == [0, HOLD + 1]
    assert f"Making room for {urgent['id']}" in story(client, victim["id"])
    assert client.job(bystander["id"])["attempt"] == 1


def test_a_small_job_fills_a_gap_and_gives_it_back_to_the_large_one_ahead_of_it(client, tmp_path):
    first, first_script = held_job(client, tmp_path)
    large = client.submit(WINE | {"resources": {"devices": 2}})["id"]
    filler, filler_script = held_job(client, tmp_path)
    assert client.job(large)["state"] == "queued"

    first_script.release()

    for job_id in (first["id"], large, filler["id"]):
        succeed(client, job_id)
    assert "preempted" in kinds(client, filler["id"])
    assert filler_script.steps() == list(range(TOTAL))


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_a_job_resumed_on_another_number_of_ranks_ends_with_the_same_bits(client, tmp_path, before, after):
    spec = digits(before, epochs=30 / STEPS_AN_EPOCH, optimizer={"name": "SGD", "lr": 0.1})
    expected = result_of(client, train(client, spec)["id"])
    script = Script(tmp_path, action="hold", at=11)
    job_id = client.submit(spec | {"name": script.name})["id"]
    script.await_hold()
    client.wait(client.pause(job_id)["id"])

    job = succeed(client, client.resume(job_id, devices=after)["id"])

    assert (job["ranks"], job["progress"]["step"], job["spec"]["chunk_size"]) == (after, 30, 9)
    assert result_of(client, job_id) == expected
    assert f"From step 12, devices is {after}, where it was {before}" in story(client, job_id)


def test_cancel_ends_every_rank_and_its_children_and_the_job_can_still_be_resumed(client, tmp_path):
    script = Script(tmp_path, action="spawn", at=HOLD)
    job_id = client.submit(digits(2, name=script.name))["id"]
    processes = psutil.Process(script.await_hold()).parent().children(recursive=True)
    assert len(processes) == 4

    assert client.wait(client.cancel(job_id)["id"], 30)["state"] == "cancelled"

    until(lambda: not any(map(is_alive, processes)), 10)
    succeed(client, client.resume(job_id)["id"])
    assert result_of(client, job_id) == undisturbed(client, 2)


def test_a_time_limit_checkpoints_and_stops_and_more_time_gives_the_same_bits(client, tmp_path):
    script = Script(tmp_path, sleep=0.01)
    job = client.wait(client.submit(digits(2, name=script.name, time_limit_seconds=0.5))["id"], 60)
    assert (job["state"], job["error"]["kind"]) == ("failed", "time_limit")
    assert 0 < client.checkpoints(job["id"])[-1]["step"] == job["progress"]["step"] < TOTAL
    with pytest.raises(ApiError, match="larger `time_limit_seconds`"):
        client.resume(job["id"])

    assert succeed(client, client.resume(job["id"], time_limit_seconds=600)["id"])["error"] is None

    assert result_of(client, job["id"]) == undisturbed(client, 2)
    assert script.steps() == list(range(TOTAL))


def test_a_finished_job_takes_more_epochs_and_ends_as_if_it_had_always_had_them(client):
    job = train(client, digits(epochs=1.5, schedule="constant"))
    for changes, status in (({}, 409), ({"epochs": 1}, 422)):
        with pytest.raises(ApiError) as refusal:
            client.resume(job["id"], **changes)
        assert refusal.value.status == status

    succeed(client, client.resume(job["id"], epochs=3)["id"])

    assert result_of(client, job["id"]) == result_of(client, train(client, digits(schedule="constant"))["id"])


def test_more_ranks_than_chunks_keeps_the_model_and_says_how_to_use_them(client):
    job = train(client, WINE | {"schedule": "constant"})
    resumed = succeed(client, client.resume(job["id"], epochs=2, devices=2)["id"])
    assert (resumed["ranks"], resumed["spec"]["chunk_size"]) == (2, 128)
    assert "only 1 of them will have a chunk of each batch, so to use them all" in story(client, job["id"])
    unmoved = train(client, WINE | {"schedule": "constant", "epochs": 2})
    assert result_of(client, job["id"]) == result_of(client, unmoved["id"])
