"""Sweeps of real jobs."""

import json
import statistics

import pytest

from tests.e2e.commands import output_of, python
from tests.e2e.specs import digits
from tests.harness.results import result_of, train
from tests.harness.services import Embedded, paceline

SPACE = {"optimizer.lr": {"min": 1e-4, "max": 0.1, "log": True}, "trainer.network.dropout": [0.0, 0.3]}
SWEEP = digits(batch_size=128, chunk_size=64, epochs=4) | {
    "sweep": {"parameters": SPACE, "trials": 6, "halving": {"factor": 2}, "metric": "val/accuracy"}
}


def finished(client, spec):
    sweep = client.wait(client.submit(spec)["id"], 120)
    assert sweep["state"] == "succeeded", sweep
    return sweep


@pytest.mark.thorough
def test_one_device_gives_the_outcome_of_two_and_the_winners_spec_gives_its_bits(service, client, tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps(SWEEP))
    done = paceline("run", "sweep.json", "--out", "model", "--json", cwd=tmp_path, environment=service.environment)
    on_two = json.loads(done.stdout)
    with Embedded(tmp_path, "--accelerator", "cpu", "--devices", 1) as other:  # its one device has all the cores
        on_one = finished(other.client, SWEEP)
        frames = [
            asked.trials(each["id"]).drop(columns="jobs") for asked, each in ((other.client, on_one), (client, on_two))
        ]
        assert result_of(other.client, on_one["best_job"]) == result_of(client, on_two["best_job"])
    assert (frames[0].equals(frames[1]), on_one["best_trial"]) == (True, on_two["best_trial"])
    assert sorted(len(client.metrics(each["jobs"][0])) for each in on_two["trials"]) == [1, 1, 1, 2, 2, 4]
    assert f"Trial {on_two['best_trial']} wins" in done.stderr
    assert client.trials(on_two["id"], "polars").columns[4:6] == list(SPACE)

    plain = train(client, tmp_path / "model/spec.yaml")
    assert result_of(client, plain["id"]) == result_of(client, on_two["best_job"])
    assert plain["best_metrics"]["val/accuracy"] == on_two["best_value"]
    assert (tmp_path / "model/model.safetensors").read_bytes() == output_of(client, plain["id"], "best")[
        "model.safetensors"
    ]


def test_folds_give_the_mean_and_the_spread_of_their_jobs(client):
    sweep = finished(client, digits(epochs=1, batch_size=128, chunk_size=128) | {"sweep": {"folds": 3}})
    (trial,) = sweep["trials"]
    jobs = list(map(client.job, trial["jobs"]))
    assert [sweep["spec"]["sweep"][key] for key in ("metric", "mode")] == ["val/loss", "min"]
    losses = [job["metrics"]["val/loss"] for job in jobs]
    assert [job["spec"]["data"]["split"]["fold"] for job in jobs] == [0, 1, 2]
    assert (trial["value"], trial["spread"]) == pytest.approx((statistics.mean(losses), statistics.stdev(losses)))
    assert "Read 1,797 training and 0 validation" in str(client.events(sweep["best_job"]))


def test_a_script_is_swept_through_its_variables_and_paused_at_the_epochs_that_it_reports(client):
    source = """
        done = int((out / "epoch").read_text()) if (out / "epoch").exists() else 0
        for epoch in range(done + 1, 1000 if attempt == 1 else done + 3):
            (out / "epoch").write_text(str(epoch))
            job.report({"score": -abs(int(os.environ["X"]) - 2) - (0 if attempt > 1 else 1 / epoch)}, epoch=epoch)
            job.save()
            if job.should_stop():
                break
            time.sleep(0.1)
    """
    options = {"parameters": {"env.X": [1, 2, 4]}, "search": "grid", "halving": True, "metric": "score", "mode": "max"}
    trials = finished(client, python(source, sweep=options))["trials"]
    assert sorted((each["parameters"]["env.X"], each["state"], each["values"]) for each in trials) == [
        (1, "pruned", [-2]),
        (2, "succeeded", [-1, 0]),
        (4, "pruned", [-3]),
    ]
