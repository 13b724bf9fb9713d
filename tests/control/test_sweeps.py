"""Sweeps on a real database. A stand-in for a worker reports values that are a known function of the parameters."""

import itertools
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.errors import ConflictError
from paceline.plane.interface import Ticket, WorkerInfo
from paceline.settings import Settings
from paceline.spec import SpecError
from paceline.spec.sweep import parse_sweep
from paceline.states import Outcome, Stop
from paceline_api.sweep_views import SweepView
from paceline_control.scheduler.rounds import place
from paceline_control.services import Services
from paceline_control.store.queue.attempts import Claim
from paceline_control.sweeps.driver import advance
from paceline_control.sweeps.search import importances, suggest
from paceline_migrations import upgrade
from tests.api.acting import WINE, epoch_report, on_sqlite, stored

RATES = {"optimizer.lr": {"min": 1e-5, "max": 1, "log": True}}


def sweep_of(**options):
    return WINE | {"epochs": 9, "sweep": {"parameters": RATES, "metric": "val/loss"} | options}


def bowl(spec, epoch):
    """Lowest at a rate of 0.001, and lower with each epoch."""
    return abs(math.log10(spec["optimizer"]["lr"]) + 3) + 1 / epoch


class Bench:
    """Runs jobs an epoch at a time, in a random order. With `chaos`, attempts overshoot their rungs and are lost."""

    def __init__(self, url, home, devices=1, loss=bowl, chaos=None):
        self.settings = Settings(home=home, database_url=url)
        self.cluster = Services(self.settings, timers=False)
        upgrade(self.cluster.database)
        self.offer = WorkerInfo("w-1", "w", "cpu", devices, "p", 1, 3600)
        self.cluster.workers.register(self.offer)
        self.loss, self.chaos, self.running, self.epochs, self.most_at_once = loss, chaos, [], 0, 0
        self._batches = itertools.count(1)

    def turn(self):
        self.cluster.workers.renew(self.offer, draining=False)
        while advance(self.cluster.database, self.cluster.jobs):
            pass
        for delivery in place(self.cluster.database):
            listed = (claim := Claim(self.cluster.database, Ticket.new(*delivery))).take().checkpoints
            self.running.append([claim, listed[-1].step if listed else 0])
        self.most_at_once = max(self.most_at_once, len(self.running))
        if self.running:
            self._train((self.chaos or random.Random(0)).choice(self.running))

    def _train(self, attempt):
        claim, done = attempt
        job, outcome = self.cluster.jobs.get(claim.job_id), (None,)
        if job.stop and not (self.chaos and self.chaos.random() < 0.4):
            outcome = (Outcome.STOPPED,)
        elif self.chaos and self.chaos.random() < 0.05:
            outcome = (Outcome.VANISHED, "its worker died")
        elif isinstance(loss := self.loss(job.spec, epoch := done + 1), str):
            outcome = (Outcome.FAILED, loss, "data")
        else:
            attempt[1], self.epochs = epoch, self.epochs + 1
            files = {"a": {"size": 1, "sha256": "", "key": f"jobs/{job.id}/attempt-{claim.attempt}/{epoch}/0/data"}}
            records = [epoch_report(epoch, epoch, 0, {"val/loss": loss}), stored(epoch, files, 1, epoch=epoch)]
            claim.write(next(self._batches), records)
            outcome = (Outcome.FINISHED,) if epoch == job.spec["epochs"] else outcome
        if outcome[0]:
            self.running.remove(attempt)
            claim.end(*outcome)

    def view(self, sweep_id):
        return SweepView.read(self.cluster.sweeps, self.cluster.sweeps.get(sweep_id))

    def finish(self, sweep_id):
        for _ in range(2000):
            self.turn()
            if self.cluster.sweeps.get(sweep_id).state not in ("queued", "running", "stopping"):
                break
        return self.view(sweep_id)

    def run(self, spec, owner="admin"):
        return self.finish(self.cluster.sweeps.submit(owner, spec).id)


@pytest.fixture
def bench(database_url, tmp_path):
    made = []
    yield lambda **options: made.append(Bench(database_url, tmp_path, **options)) or made[-1]
    for each in made:
        each.cluster.database.engine.dispose()


def outcome_of(sweep):
    return sweep.state, sweep.best_trial, [(each.parameters, each.values, each.state) for each in sweep.trials]


def test_the_outcome_depends_on_the_spec_alone_and_not_on_devices_order_or_lost_attempts(bench):
    spec = sweep_of(trials=9, parallel=3, halving=True)
    calm, wild = bench().run(spec), (chaotic := bench(devices=4, chaos=random.Random(1))).run(spec)
    assert outcome_of(calm) == outcome_of(wild)
    assert (calm.state, chaotic.most_at_once) == ("succeeded", 3)


@on_sqlite
def test_on_one_device_trials_pause_at_each_rung_and_only_the_best_go_on(bench):
    one = bench()
    sweep = one.run(sweep_of(trials=9, search="random", halving={"min_epochs": 1, "factor": 3}))
    by_distance = sorted(sweep.trials, key=lambda each: abs(math.log10(each.parameters["optimizer.lr"]) + 3))
    assert [(len(each.values), each.state) for each in by_distance] == [
        (3, "succeeded"),
        *[(2, "pruned")] * 2,
        *[(1, "pruned")] * 6,
    ]
    assert (one.epochs, sweep.best_trial) == (9 * 1 + 3 * 2 + 1 * 6, by_distance[0].number)
    for trial in by_distance[1:]:
        job = one.cluster.jobs.get(trial.jobs[0])
        assert (job.state, one.cluster.checkpoints.all(job.id), bool(job.metrics)) == ("cancelled", [], True)
        assert job.reason == "pruned by its sweep"


@pytest.mark.slow
@on_sqlite
def test_a_trial_that_is_nan_or_fails_is_never_promoted_and_a_best_epoch_counts(bench):
    curves = {
        1: [0.1, None],
        2: [0.1, "a bad row"],
        3: [9, 0.2, 7, 8],
        4: [0.5, 0.4, 0.3, 0.25],
        5: [1] * 4,
        6: [2] * 4,
    }
    made = bench(loss=lambda spec, epoch: curves[spec["seed"]][epoch - 1])
    options = {"parameters": {"seed": list(curves)}, "search": "grid", "halving": {"min_epochs": 2}}
    sweep = made.run(sweep_of(**options) | {"epochs": 4})
    assert sorted((each.parameters["seed"], each.state, each.value) for each in sweep.trials) == [
        (1, "failed", None),
        (2, "failed", None),
        (3, "succeeded", 0.2),
        (4, "succeeded", 0.25),
        (5, "pruned", 1),
        (6, "pruned", 2),
    ]
    assert sweep.trials[sweep.best_trial].parameters == {"seed": 3}


@on_sqlite
def test_a_sweep_fails_early_if_every_trial_fails_or_none_has_the_metric(bench):
    sweep = bench(loss=lambda *_: "no such column").run(sweep_of(trials=100))
    assert (sweep.state, sweep.error.kind, len(sweep.trials) < 8) == ("failed", "data", True)
    assert sweep.error.message.endswith("no such column")
    sweep = bench().run(sweep_of(trials=100, parallel=1, metric="val/los"))
    assert (sweep.state, len(sweep.trials)) == ("failed", 1)
    assert sweep.error.message.endswith('did you mean "val/loss"? Choose from: val/loss')


def test_it_keeps_to_its_owners_limits_and_is_paused_cancelled_resumed_and_deleted_as_one(bench):
    made, spec = bench(devices=4), sweep_of(trials=4, parallel=4, halving={"factor": 2}, search="random")
    sweeps, expected = made.cluster.sweeps, outcome_of(made.run(spec))
    made.cluster.users.create("ada", {"devices": 2, "queued_jobs": 1})
    sweep_id, made.most_at_once = sweeps.submit("ada", spec).id, 0
    for stop, state in ((Stop.PAUSE, "paused"), (Stop.CANCEL, "cancelled")):
        for _ in range(4):
            made.turn()
        with pytest.raises(ConflictError, match="cancel it"):
            sweeps.delete(sweep_id)
        sweeps.stop(sweep_id, stop)
        sweep = made.finish(sweep_id)
        jobs = {made.cluster.jobs.get(job_id).state for trial in sweep.trials for job_id in trial.jobs}
        assert (sweep.state, jobs - {"cancelled"} <= {state}, made.running) == (state, True, [])
        sweeps.resume(sweep_id)
    assert (outcome_of(made.finish(sweep_id)), made.most_at_once) == (expected, 2)
    sweeps.delete(sweep_id)
    assert made.cluster.users.usage(made.cluster.users.get("ada")).stored_bytes == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"parameters": {"optimizer.learning_rate": [1]}},
            "sweep.parameters.optimizer.learning_rate: with 1, optimizer.learning_rate: unknown key; did you mean",
        ),
        ({"parameters": {"nope.deep": [1]}}, "sweep.parameters.nope.deep: with 1, nope: unknown key"),
        ({"parameters": {"optimizer": {"lr": {"min": -1, "max": 1}}}}, "sweep.parameters.optimizer.lr: with -1"),
        ({"parameters": {"data.validation_fraction": {"min": 0.1, "max": 1}}}, "validation_fraction: with 1,"),
        ({"parameters": {"batch_size": [32, 0]}}, "sweep.parameters.batch_size: with 0"),
        ({"parameters": {"batch_size": []}}, "sweep.parameters.batch_size: must be a list of one or more"),
        ({"parameters": {"batch_size": {"min": 9, "max": 3}}}, "sweep.parameters.batch_size: min (9) must be below"),
        ({"parameters": {"seed": {"min": 0, "max": 9, "log": True}}}, "sweep.parameters.seed: with log, min must be"),
        ({"search": "grid"}, "sweep.parameters.optimizer.lr: for a grid, give a list"),
        (
            {"search": "grid", "parameters": {"seed": {"min": 0, "max": 10**9}}},
            "sweep.parameters.seed: has 1,000,000,001",
        ),
        ({"halving": {"min_epochs": 9}}, "sweep.halving.min_epochs: must be below the 9 epochs"),
        ({"parameters": {}}, "sweep.parameters: is required"),
        ({"trails": 3}, 'sweep.trails: unknown key; did you mean "trials"?'),
    ],
)
def test_a_wrong_sweep_is_refused_and_names_the_parameter(options, message):
    with pytest.raises(SpecError) as refusal:
        parse_sweep(sweep_of(**options))
    assert message in str(refusal.value)


def test_a_range_is_of_whole_numbers_only_where_its_field_is():
    ranges = {"batch_size": {"min": 8, "max": 64}, "optimizer.args.weight_decay": {"min": 0, "max": 1}}
    sweep = parse_sweep(sweep_of(parameters=ranges))[1]
    assert [each.type for each in sweep.parameters.values()] == ["int", "float"]


@settings(max_examples=20)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 9))
def test_a_grid_has_each_point_once(sizes, seed):
    paths = dict(zip(("seed", "batch_size", "max_skips"), ([*range(1, size + 1)] for size in sizes), strict=False))
    sweep = parse_sweep(sweep_of(parameters=paths, search="grid", seed=seed))[1]
    points = [tuple(suggest(sweep, number, []).values()) for number in range(sweep.trials)]
    assert sorted(points) == list(itertools.product(*paths.values()))


def test_tpe_closes_in_on_the_optimum_and_the_parameter_that_matters_is_found():
    sweep, results = parse_sweep(sweep_of(parameters=RATES | {"seed": [1, 2, 3]}, trials=40))[1], []
    for number in range(40):
        point = suggest(sweep, number, results if number >= 10 else [])
        results.append((point, abs(math.log10(point["optimizer.lr"]) + 3)))
    assert sorted(value for _, value in results[20:])[10] < 0.6  # at random, the median is 1.25
    assert importances(sweep, results)["optimizer.lr"] > 0.6
