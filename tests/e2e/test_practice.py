"""Surveys, early stopping, warm starts and artifacts, through the service."""

import io
import json

import pytest
from PIL import Image

from paceline.client import ApiError
from tests.e2e.specs import WINE, digits, kill_in_mid_epoch, kinds, story
from tests.harness.processes import until
from tests.harness.results import result_of, succeed, train
from tests.harness.scripts import Script
from tests.harness.services import paceline


@pytest.mark.thorough
def test_a_killed_job_takes_the_same_decisions_and_has_the_same_curves_and_test_scores(client, tmp_path):
    spec = digits(2, epochs=40, optimizer={"lr": 0.05}, ema_decay=0.5, validate_every_steps=25, early_stopping=3)
    spec |= {"schedule": {"kind": "plateau", "patience": 0, "factor": 0.7, "threshold": 0.1}}
    spec["data"] |= {"test": "builtin:digits"}
    first = train(client, spec)
    last_step = first["progress"]["step"]
    assert last_step < first["progress"]["total_steps"]
    assert {"rate_dropped", "stopped_early", "tested"} <= set(kinds(client, first["id"]))

    killed, undisturbed = kill_in_mid_epoch(client, spec, tmp_path, step=last_step - 69)  # patience is running out
    assert client.attempts(killed["id"])[-1]["first_step"] >= last_step - 89
    assert result_of(client, killed["id"]) == result_of(client, undisturbed["id"])
    assert killed["metrics"]["test/accuracy"] > 0.9
    assert client.steps(killed["id"]) == client.steps(undisturbed["id"])
    for name in ("val-confusion.json", "test-mistakes.json"):
        assert client.artifact(killed["id"], name) == client.artifact(undisturbed["id"], name)

    with pytest.raises(ApiError, match="stopped early"):
        client.resume(first["id"])
    assert succeed(client, client.resume(first["id"], epochs=41)["id"])["progress"]["step"] > last_step


def test_the_surveyed_rate_replaces_auto_and_gives_the_same_model(client):
    auto = train(client, digits(2, epochs=1, optimizer={"lr": "auto"}))
    assert auto["spec"]["optimizer"]["lr"] == json.loads(client.artifact(auto["id"], "survey.json"))["suggested_lr"]
    assert result_of(client, train(client, auto["spec"])["id"]) == result_of(client, auto["id"])


def test_a_survey_is_a_job_of_its_own_that_ends_with_its_curve(service, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(WINE | {"survey": {"only": True}}))
    job = json.loads(
        paceline(
            "run", tmp_path / "job.json", "--out", tmp_path / "out", "--json", environment=service.environment
        ).stdout
    )
    curve = json.loads((tmp_path / "out/survey.json").read_text())
    assert job["metrics"] == {"survey/suggested_lr": curve["suggested_lr"]}
    assert len(curve["rates"]) == len(curve["losses"]) >= 100
    assert Image.open(tmp_path / "out/survey.png").format == "PNG"
    assert service.client.checkpoints(job["id"]) == []
    with pytest.raises(ApiError, match="is a survey"):
        service.client.resume(job["id"])


def test_the_artifacts_command_fetches_every_plot_and_names_those_there_are(service, tmp_path):
    job = train(service.client, digits(epochs=1))
    paths = paceline("artifacts", job["id"], "--out", tmp_path, environment=service.environment).stdout.split()
    stems = ("curves", "val-confusion", "val-mistakes", "val-precision-recall", "val-report", "val-roc")
    assert paths == [f"{tmp_path}/{stem}.{suffix}" for stem in stems for suffix in ("png", "json")]
    assert all(Image.open(path).format == "PNG" for path in paths[::2])
    assert [point["step"] for point in service.client.steps(job["id"])] == list(range(1, 69))
    with pytest.raises(ApiError, match=r'no artifact "curves.jpg"; did you mean "curves.\w+"'):
        service.client.artifact(job["id"], "curves.jpg")


def test_the_series_grows_while_the_job_runs_and_outlasts_its_divergence(client, tmp_path):
    job = client.submit(digits(name=Script(tmp_path, sleep=0.05).name, epochs=100))
    points = until(lambda: client.steps(job["id"]))
    assert client.job(job["id"])["state"] == "running"
    assert {"train/loss", "train/lr", "train/grad_norm"} <= set(points[0]["values"])

    job = client.wait(client.submit(digits(optimizer={"name": "SGD", "lr": 1e12}))["id"])
    assert job["error"]["kind"] == "diverged"
    assert client.steps(job["id"])[-1]["values"]["train/skipped"] == 1
    assert Image.open(io.BytesIO(client.artifact(job["id"], "curves.png"))).format == "PNG"


def test_deleting_the_first_job_does_not_break_a_warm_start_and_deleting_both_frees_everything(cluster):
    client = cluster.client
    first = train(client, digits(epochs=1))
    spec = digits(3, epochs=1, warm_start=first["id"])
    expected = result_of(client, (early := train(client, spec))["id"])
    assert "loaded model.body.1.weight" in story(client, early["id"])
    assert early["metrics"]["train/loss"] < 0.7 * first["metrics"]["train/loss"]
    client.delete(early["id"])

    waiting = client.submit(spec | {"resources": {"devices": 99}})
    client.delete(first["id"])
    until(lambda: len(cluster.objects(f"jobs/{first['id']}")) == 2, what="all but the weights and manifest to go")
    client.pause(waiting["id"])
    second = succeed(client, client.resume(waiting["id"], devices=3)["id"])
    again = train(client, second["spec"])
    assert result_of(client, second["id"]) == result_of(client, again["id"]) == expected

    for job in (second, again):
        client.delete(job["id"])
    until(lambda: not cluster.objects(f"jobs/{first['id']}"), what="the last checkpoint to go")


@pytest.mark.parametrize(
    ("warm_start", "field", "message"),
    [
        ({"job": "job-0"}, "job", 'no job "job-0"'),
        ({"checkpoint": "last"}, "checkpoint", "Choose from: best, latest, ckpt-"),
    ],
)
def test_a_warm_start_from_nothing_is_refused_at_submit(warm_start, field, message, client):
    with pytest.raises(ApiError) as error:
        client.submit(WINE | {"warm_start": {"job": train(client, WINE)["id"]} | warm_start})
    assert message in error.value.errors[f"warm_start.{field}"]
