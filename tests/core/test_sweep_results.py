"""What a cross-validation delivers, and the remedy for a parameter that suits only some trials."""

import pytest

from paceline.spec import SpecError, parse_yaml
from paceline.spec.sweep import parse_sweep, trial_document
from paceline.states import Stop
from tests.api.acting import WINE
from tests.control.test_sweeps import bench  # noqa: F401

FOLDS = WINE | {"epochs": 6, "early_stopping": 9, "sweep": {"folds": 3, "metric": "val/loss"}}


def best_at_two_three_and_six(spec, epoch):
    return abs(epoch - (2, 6, 3)[(spec["data"].get("split") or {}).get("fold") or 0])


def test_a_cross_validation_delivers_a_model_of_every_row_even_after_a_pause(bench):  # noqa: F811
    bench = bench(loss=best_at_two_three_and_six)
    sweeps = bench.cluster.sweeps
    sweep_id = sweeps.submit("admin", FOLDS).id
    while bench.epochs < 3 * 6 + 1 and sweeps.get(sweep_id).state in ("queued", "running"):
        bench.turn()
    sweeps.stop(sweep_id, Stop.PAUSE)
    assert bench.finish(sweep_id).state == "paused"
    sweeps.resume(sweep_id)
    sweep = bench.finish(sweep_id)
    job, (trial,) = bench.cluster.jobs.get(sweep.best_job), sweep.trials
    assert (sweep.state, job.state, job.id in trial.jobs, bench.epochs) == ("succeeded", "succeeded", False, 21)
    assert (job.spec["data"].get("split"), job.spec["data"]["validation_fraction"]) == (None, 0)
    assert (job.spec["epochs"], job.spec["early_stopping"]) == (3, None)


def test_a_winner_that_needs_validation_rows_is_trained_with_the_usual_share(bench):  # noqa: F811
    bench = bench(loss=best_at_two_three_and_six)
    spec = bench.cluster.jobs.get(bench.run(FOLDS | {"schedule": "plateau"}).best_job).spec
    assert (spec["data"].get("split"), spec["data"]["validation_fraction"], spec["epochs"]) == (None, 0.1, 6)


@pytest.mark.parametrize("names", [["adamw", "sgd"], ["sgd", "adamw"]])
def test_the_refusal_of_a_conditional_parameter_shows_whole_sections_that_work(names):
    parameters = {"optimizer.name": names, "optimizer.args.momentum": [0.5, 0.9]}
    with pytest.raises(SpecError) as caught:
        parse_sweep(WINE | {"optimizer": {"lr": 0.02}, "sweep": {"search": "grid", "parameters": parameters}})
    shown = parse_yaml(str(caught.value).splitlines()[-1])
    job, sweep, _ = parse_sweep(WINE | {"sweep": {"search": "grid", "parameters": shown}})
    tried = [trial_document(job, sweep, {"optimizer": each})["optimizer"] for each in sweep.parameters["optimizer"]]
    found = {(each["name"], each["lr"], each.get("args", {}).get("momentum")) for each in tried}
    assert (sweep.trials, found) == (3, {("adamw", 0.02, None), ("sgd", 0.02, 0.5), ("sgd", 0.02, 0.9)})


def test_a_misspelt_option_gets_no_list_that_leaves_it_out():
    parameters = {"optimizer.name": ["adamw", "sgd"], "optimizer.args.momentun": [0.5, 0.9]}
    with pytest.raises(SpecError) as caught:
        parse_sweep(WINE | {"sweep": {"parameters": parameters}})
    assert "in place of" not in str(caught.value)
