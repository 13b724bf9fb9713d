"""What every registered trainer must do. A new family joins by adding its cases to CASES, or to PRETRAINED.

With TEST_COMPILED set, as by `make test-compiled`, the jobs have `compile: true`.
"""

import os
import re
import tempfile
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_diabetes, load_digits

from paceline.formats.instances import Instance
from paceline.formats.roles import BUILTINS
from paceline.spec import KINDS, JobSpec
from paceline.spec.job import SHARDED_KINDS
from paceline.spec.training.watches import HIGHER_IS_BETTER
from paceline_trainers import load
from paceline_trainers.families import FAMILIES
from tests.harness.compose import ROOT
from tests.harness.results import largest_difference
from tests.trainers.jobs import dataset, replaying_traces, train, train_quickly, written
from tests.trainers.ranks import assert_same_training, first_rank, on_ranks
from tests.trainers.sharding import assert_all_same, sharded_runs
from tests.trainers.streaming.shards import narrow, sharded
from tests.trainers.worlds import Homing


@dataclass(frozen=True)
class Case:
    trainer: dict
    data: str | None
    metric: str
    bound: float
    """The metric gets above it or, if lower is better, below."""
    more: dict = field(default_factory=dict)
    epochs: int = 4
    short: dict = field(default_factory=dict)
    """For a trainer that makes its own data, the options with which an epoch has eight steps."""


def supervised(**network):
    return {"kind": "supervised", "network": {"dropout": 0.1, **network}}


def generative(kind, data, bound, epochs=4, **options):
    """Untrained, each gives samples that are at least half as far again from the data as `bound`."""
    network = {"channels": [8], "hidden": [32]} if data == "builtin:digits" else {"hidden": [32, 32]}
    return Case({"kind": kind, "network": network, **options}, data, "val/sample_distance", bound, epochs=epochs)


def encoder(kind, method, epochs=6, **options):
    """With one label a class, the untrained encoders get under 0.7."""
    trainer = {"kind": kind, "method": method, "network": {"hidden": [128]}, "probe_labels": 1, **options}
    return Case(trainer, "builtin:digits", "val/probe_accuracy", 0.7, epochs=epochs)


def agent(method, discrete):
    """Untrained, each returns under -3.5. With the short options, the first update is in the third step; by the
    fourth the buffer has wrapped around, and the first episodes still run."""
    world = {"environment": "worlds:Homing", "environment_args": {"discrete": discrete}, "max_episode_steps": 7}
    trainer = {"kind": "off_policy", "method": method, "network": {"hidden": [32]}, **world}
    short = {"collectors": 3, "collect_steps": 1, "steps_per_epoch": 24, "warmup_steps": 9, "buffer_size": 5}
    short |= {"critic_steps": 1, "return_steps": 2} | ({} if method == "dqn" else {"policy_steps": 1})
    trainer |= {"discount": 0.5, "steps_per_epoch": 300 if method == "dqn" else 120}
    return Case(trainer, None, "val/return", -2, {"code": WORLDS}, short=short)


def router(method, bound, **options):
    """Untrained, each has tours that are over a tenth longer than `bound`."""
    network = {"width": 32, "layers": 1, "heads": 2, "feed_forward": 32}
    trainer = {"kind": "routing", "method": method, "customers": 8, "capacity": 20, "network": network, **options}
    short = {"instances_per_epoch": 390, "customers": 4, "validation_instances": 20}
    short |= {} if method == "pomo" else {"baseline_instances": 20}
    return Case(trainer | {"instances_per_epoch": 1000}, None, "val/cost", bound, short=short)


CHAINS = {"langevin_steps": 5, "fresh_share": 0.25, "buffer_size": 120}
LEVELS = {"method": "score_matching", "langevin_steps": 5, "levels": 8}
UNTRACEABLE = ("contrastive", "multiview", "routing", "custom")
COMPILED = {"compile": True} if os.environ.get("TEST_COMPILED") else {}
MIXUP = str(ROOT / "examples" / "custom-trainer" / "mixup.py")
WORLDS = str(ROOT / "tests" / "trainers" / "worlds.py")

CASES = {
    "mlp classification": Case(supervised(name="mlp", hidden=[64]), "builtin:digits", "val/accuracy", 0.9),
    "mlp regression": Case(supervised(name="mlp", hidden=[32]), "builtin:diabetes", "val/r2", 0.3),
    "tabular classification": Case(supervised(hidden=[32], members=3), "builtin:digits", "val/accuracy", 0.9),
    "tabular regression": Case(supervised(hidden=[32], members=3), "builtin:diabetes", "val/r2", 0.3),
    "cnn": Case(supervised(name="cnn", channels=[16, 16], hidden=[64]), "builtin:digits", "val/accuracy", 0.85),
    "resnet": Case(supervised(name="resnet", channels=[16, 32], blocks=1), "builtin:digits", "val/accuracy", 0.85),
    "vae": generative("vae", "builtin:digits", 0.35, conditional=True, beta_ramp_epochs=1),
    "gaussian vae": generative("vae", "builtin:diabetes", 0.3, 12),
    "non_saturating": generative("gan", "builtin:digits", 0.3, conditional=True),
    "wgan_gp": generative("gan", "builtin:digits", 0.3, method="wgan_gp"),
    "vae_gan": generative("vae_gan", "builtin:digits", 0.3, 12, margin=0.03),
    "contrastive_divergence": generative("energy", "builtin:digits", 0.3, **CHAINS),
    "score_matching": generative("energy", "builtin:digits", 0.3, 6, **LEVELS),
    "simclr": encoder("contrastive", "simclr"),
    "moco": encoder("contrastive", "moco", queue_size=120),
    "byol": encoder("contrastive", "byol"),
    "simsiam": encoder("contrastive", "simsiam"),
    "barlow": encoder("contrastive", "barlow", projection=16),
    "mib": encoder("multiview", "mib"),
    "infomax": encoder("multiview", "infomax", epochs=12),
    "dvib": encoder("multiview", "dvib"),
    "dqn": agent("dqn", discrete=True),
    "sac": agent("sac", discrete=False),
    "awr": agent("awr", discrete=False),
    "awac": agent("awac", discrete=False),
    "crr": agent("crr", discrete=True),
    "dynamic_attention": router("dynamic_attention", 5.2, warmup_epochs=2),
    "pomo": router("pomo", 4.5),
    "custom": Case(
        {"kind": "custom", "factory": "mixup:Mixup"}, "builtin:digits", "val/accuracy", 0.9, {"code": MIXUP}
    ),
}
LORA = {"lora": {"rank": 16, "dropout": 0.1}}
PRETRAINED = {"language_model": Case({"kind": "language_model", "network": LORA}, "chats", "val/loss", 4, epochs=3)}
"""These get a tiny model, and rows, that are made for each test. A uniform guess has a loss above 5.5."""


def cases(wanted=lambda _: True, among=CASES | PRETRAINED, others=pytest.mark.thorough):
    """`make test` takes the first case of each kind. The others get that mark."""
    chosen, kinds = [], set()
    for name, case in among.items():
        if wanted(case):
            chosen.append(pytest.param(case, id=name, marks=[others] * (case.trainer["kind"] in kinds)))
            kinds.add(case.trainer["kind"])
    return pytest.mark.parametrize("case", chosen)


every_trainer = cases()
every_case = cases(among=CASES)
every_self_fed_case = cases(lambda case: not case.data)
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def spec_of(case, **more):
    """Batches of 50 rows in chunks of 20, 20 and 10."""
    data = {"data": {"train": case.data}} if case.data else {}
    return {"trainer": case.trainer, "batch_size": 50, "chunk_size": 20} | COMPILED | data | case.more | more


def chat_spec_of(case, tmp_path, rows=400, **more):
    from tests.trainers.pretrained.tiny import build, chats  # which imports transformers

    folder = Path(tempfile.mkdtemp(dir=tmp_path))
    network = case.trainer["network"] | {"pretrained": build("llama", folder / "llama")}
    data = {"train": chats(folder / "chats.jsonl", rows)}
    return spec_of(case, trainer=case.trainer | {"network": network}, data=data, **more)


def whole_spec_of(case, tmp_path, **more):
    return chat_spec_of(case, tmp_path, **more) if case.data == "chats" else spec_of(case, **more)


def short_spec_of(case, tmp_path, **more):
    """On 400 rows, an epoch has seven or eight steps."""
    if case.data == "chats":
        return chat_spec_of(case, tmp_path, **more)
    if not case.data:
        return spec_of(case, trainer=case.trainer | case.short, **more)
    x, y = {"builtin:digits": load_digits, "builtin:diabetes": load_diabetes}[case.data](return_X_y=True)
    x = x.reshape(-1, 8, 8).astype(np.uint8) if case.data == "builtin:digits" else x
    return spec_of(case, data={"train": dataset(tmp_path, x=x[:400], y=y[:400])}, **more)


def tune(group, spec, folder, resume=None, stop_at=None):
    from tests.trainers.pretrained import tiny

    return tiny.tune(spec, folder, group, resume, stop_at)


def run(ranks, spec, folder, after=None, stop_at=None, device="cpu", how=train_quickly):
    """The first rank's record of an attempt, which goes on from the attempt `after`."""
    resume = after and after.latest
    if spec["trainer"]["kind"] == "language_model":
        return first_rank(ranks, tune, spec, folder, resume, stop_at, device=device, forked=device == "cpu")
    return first_rank(ranks, how, spec, folder, resume, stop_at, device=device)


def test_every_kind_has_a_family_and_a_case():
    assert set(FAMILIES) == {case.trainer["kind"] for case in CASES.values()}
    assert set(KINDS) - set(FAMILIES) == {case.trainer["kind"] for case in PRETRAINED.values()}


@every_trainer
@every_device
def test_it_learns_and_reports_the_metrics_that_its_spec_names(case, device, tmp_path):
    spec = whole_spec_of(case, tmp_path, epochs=case.epochs, chunk_size=50, optimizer={"lr": 0.005})
    recorder = run(1, spec, tmp_path, device=device, how=train)
    assert (recorder.epochs[-1][case.metric] >= case.bound) == case.metric.endswith(HIGHER_IS_BETTER)
    assert set(JobSpec(**recorder.spec).trainer.metric_names()) <= set(recorder.epochs[-1])


def assert_resumes(case, device, tmp_path, **more):
    """A buffer of 120 has wrapped around before the stop."""
    attempt = partial(run, 1, short_spec_of(case, tmp_path, epochs=1.5, **more), tmp_path, device=device)
    whole, before = attempt(), attempt(stop_at=5)
    after = attempt(before)
    assert not before.epochs
    assert largest_difference(before.weights, whole.weights) > 0
    assert largest_difference(after.weights, whole.weights) == 0
    assert after.epochs == whole.epochs


def assert_same_on_any_ranks(spec, tmp_path, sizes=(4,), device="cpu"):
    """On each of `sizes`, and for a run that begins on 2 ranks and moves to 1 and to 3 within its first epoch."""
    attempt = partial(run, spec=spec, folder=tmp_path, device=device)
    whole = attempt(1)
    paused = attempt(1, after=attempt(2, stop_at=4 if device == "cpu" else 3), stop_at=1)  # a GPU stops a step later
    assert not paused.epochs
    assert largest_difference(paused.weights, whole.weights) > 0
    for other in (attempt(min(3, sizes[-1]), after=paused), *map(attempt, sizes)):
        assert_same_training(other, whole)


@cases(others=pytest.mark.slow)
def test_it_has_the_same_bits_on_one_to_four_ranks_and_when_it_moves_between_them(case, tmp_path):
    """Five chunks, of which the last is short. The last batch has one, which is fewer than the ranks."""
    assert_same_on_any_ranks(short_spec_of(case, tmp_path, epochs=1.25, chunk_size=11), tmp_path)


SHARDED = ["resnet", "custom"]
"""With an MLP that streams and the network for tables. test_sharded_models.py has the pretrained ones."""


@every_device
@pytest.mark.slow
def test_with_sharded_weights_it_has_the_bits_of_an_unsharded_job_as_it_moves_between_ranks(device, tmp_path):
    assert {CASES[name].trainer["kind"] for name in SHARDED} | {"language_model"} == set(SHARDED_KINDS)
    specs = {name: short_spec_of(CASES[name], tmp_path, epochs=0.5, chunk_size=11) for name in SHARDED}
    specs["a table"] = table_spec_of(TASKS["a threshold, text and groups"], tmp_path, epochs=0.5)
    specs["streamed"] = streamed_spec_of(CASES["mlp classification"], tmp_path) | {"epochs": 0.5}
    specs = {name: spec | {"compile": False} for name, spec in specs.items()}
    for whole, runs in sharded_runs(train_in_windows, specs, tmp_path, sizes=(), device=device).values():
        assert_all_same(whole, runs)


@cases(lambda case: case.trainer["kind"] not in UNTRACEABLE, CASES)
def test_its_traced_step_has_the_bits_of_the_eager_one(case, tmp_path):
    """The graph is replayed without compiling it. Anything that it had frozen by mistake would change the result."""
    spec = short_spec_of(case, tmp_path, epochs=1.25)
    with replaying_traces() as calls:
        traced = train_quickly(None, spec | {"compile": True}, tmp_path)
    assert len(calls) > 8
    assert not any("eagerly" in each for each in traced.events)
    assert_same_training(traced, train_quickly(None, spec | {"compile": False}, tmp_path))


@every_trainer
@pytest.mark.gpu
def test_it_resumes_in_mid_epoch_bit_for_bit_on_a_gpu(case, tmp_path):
    assert_resumes(case, "cuda", tmp_path)


@every_trainer
@pytest.mark.gpu
def test_it_has_the_same_bits_on_one_gpu_rank_and_on_two(case, tmp_path):
    assert_same_on_any_ranks(short_spec_of(case, tmp_path, epochs=2.25, chunk_size=11), tmp_path, (2,), "cuda")


def train_in_windows(*arguments):
    with narrow():
        return train_quickly(*arguments)


def streamed_spec_of(case, tmp_path):
    """A table of 400 rows in two windows. Convolutions and pretrained models stream in tests/trainers/streaming."""
    x, y = load_digits(return_X_y=True)
    table = {f"x{at}": x[:400, at] for at in range(18, 30)} | {"label": y[:400] % 2}
    trainer = case.trainer | ({"network": {"hidden": [16]}} if "network" in case.trainer else {})
    data = {"train": sharded(tmp_path, table, 8), "stream": True}
    return spec_of(case, trainer=trainer, data=data, epochs=1.25, chunk_size=17)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=kind) for kind, case in {c.trainer["kind"]: c for c in CASES.values() if c.data}.items()],
)
def test_streamed_it_has_the_same_bits_on_one_rank_and_when_it_moves_from_two_to_three(case, tmp_path):
    attempt = partial(run, spec=streamed_spec_of(case, tmp_path), folder=tmp_path, how=train_in_windows)
    whole, paused = attempt(1), attempt(2, stop_at=3)
    assert any(each.startswith("Streaming 400 rows in 8 blocks") for each in whole.events)
    assert not paused.epochs
    assert_same_training(attempt(3, after=paused), whole)


def test_streamed_a_traced_step_has_the_bits_of_the_eager_one(tmp_path):
    spec = streamed_spec_of(CASES["tabular classification"], tmp_path)
    with replaying_traces() as calls:
        traced = train_in_windows(None, spec | {"compile": True}, tmp_path)
    assert len(calls) > 8
    assert_same_training(traced, train_in_windows(None, spec | {"compile": False}, tmp_path))


NORMALISED = """
from torch import nn
def network(shape, outputs):
    layers = [nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(64, 16)), nn.BatchNorm1d(16), nn.ReLU()]
    return nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(16, outputs))
"""


@pytest.mark.parametrize("name", ["mlp classification", "byol"])
def test_batch_norm_and_spectral_norm_have_the_same_bits_on_any_ranks(name, tmp_path):
    case = replace(CASES[name], trainer=CASES[name].trainer | {"network": {"factory": "normalised:network"}})
    code = written({"normalised.py": NORMALISED}, tmp_path)
    assert_same_on_any_ranks(short_spec_of(case, tmp_path, epochs=1.25, chunk_size=13, code=code), tmp_path)


def events_of_training(recorder):
    """Each attempt says for itself how long it took to load its compiled steps."""
    return [each for each in recorder.events if not re.match(r"`\w+` was (compiled|loaded)", each)]


def train_in_single_steps(group, spec, folder):
    whole, pieces = train(group, spec, folder), [train(group, spec, folder, None, 1)]
    while pieces[-1].saved[-1].step < whole.saved[-1].step:
        pieces.append(train(group, pieces[0].spec, folder, pieces[-1].latest, 1))
    return whole, pieces


@every_self_fed_case
@every_device
def test_it_resumes_after_every_step_of_its_warm_up_and_its_episodes(case, device, tmp_path):
    spec = short_spec_of(case, tmp_path, epochs=2.25 if case.metric == "val/cost" else 1.25, chunk_size=50)
    ((whole, pieces),) = on_ranks(1, train_in_single_steps, spec, tmp_path, device=device)
    assert len(pieces) >= whole.saved[-1].step / (2 if device == "cuda" else 1)  # a GPU stops one step later
    assert largest_difference(pieces[-1].weights, whole.weights) == 0
    assert [epoch for piece in pieces for epoch in piece.epochs] == whole.epochs
    assert [event for piece in pieces for event in events_of_training(piece)] == events_of_training(whole)


TASKS = {
    "a threshold, text and groups": ({"threshold": "auto"}, {"text": "remark", "split": {"group": "shop"}}),
    "several labels, by time": (
        {"threshold": "auto", "balance_classes": True},
        {"target": ["label", "wet"], "split": {"time": "day"}},
    ),
    "several numbers, by fold": ({}, {"target": ["size", "wet"], "split": {"folds": 10}}),
}
every_task = pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)


def table_spec_of(task, tmp_path, **more):
    """A table with every kind of column, on which an epoch has eight steps."""
    (trainer, data), words = task, ["late", "box", "fine", "torn", "cheap"]
    rows = (
        f"{n % 11 / 3},{n % 7 or ''},s{n % 20},2024-{1 + n % 12:02}-{1 + n % 28:02},{words[n % 5]} {words[n % 3]},"
        f"{int(n % 11 > 7)},{'yes' if n % 5 == 3 else 'no'}\n"
        for n in range(400)
    )
    table = written({"t.csv": "size,count,shop,day,remark,wet,label\n" + "".join(rows)}, tmp_path)
    spec = {"trainer": supervised(hidden=[16], members=2) | trainer, "data": {"train": table} | data}
    return spec | {"batch_size": 50, "chunk_size": 20} | COMPILED | more


@every_task
def test_each_task_on_a_table_has_the_same_bits_when_it_moves_between_ranks(task, tmp_path):
    assert_same_on_any_ranks(table_spec_of(task, tmp_path, epochs=1.5), tmp_path, (3,))


@every_device
def test_bf16_resumes_bit_for_bit(device, tmp_path):
    assert_resumes(CASES["mlp classification"], device, tmp_path, precision="bf16")


@every_self_fed_case
def test_it_makes_fewer_rows_than_there_are_ranks(case, tmp_path):
    few = {"collectors": 2, "validation_episodes": 2, "steps_per_epoch": 16}
    if case.metric == "val/cost":
        few = {"instances_per_epoch": 9, "validation_instances": 2}
    spec = spec_of(case, trainer=case.trainer | case.short | few, epochs=1, batch_size=2, chunk_size=1)
    one, three = (on_ranks(ranks, train, spec | {"precision": "fp32"}, tmp_path)[0] for ranks in (1, 3))
    assert three.epochs == one.epochs


@cases(lambda case: case.data, CASES)
def test_it_trains_on_fewer_rows_than_ranks(case, tmp_path):
    x = np.random.default_rng(0).integers(0, 16, (2, *BUILTINS[case.data]["x"][1:]), dtype=np.uint8)
    spec = spec_of(case, data={"train": dataset(tmp_path, x=x, y=[0, 1])}, epochs=5, chunk_size=1)
    recorder = on_ranks(3, train_quickly, spec, tmp_path)[0]
    assert [epoch["step"] for epoch in recorder.epochs] == [1, 2, 3, 4, 5]
    names = set(JobSpec(**recorder.spec).trainer.metric_names(validated=False))
    assert names - {"train/probe_accuracy"} <= set(recorder.epochs[-1])  # the probe has no row left to ask about
    if case.metric == "val/probe_accuracy":
        assert len({epoch["train/spread"] for epoch in recorder.epochs}) == 5
    elif case.metric.endswith(HIGHER_IS_BETTER):
        assert recorder.epochs[-1]["train/loss"] < recorder.epochs[0]["train/loss"]
    else:
        assert len({epoch["train/sample_distance"] for epoch in recorder.epochs}) == 5


def test_a_language_model_trains_on_fewer_rows_than_ranks(tmp_path):
    spec = chat_spec_of(PRETRAINED["language_model"], tmp_path, rows=2, epochs=5, chunk_size=1)
    epochs = run(3, spec, tmp_path).epochs
    assert [epoch["step"] for epoch in epochs] == [1, 2, 3, 4, 5]
    assert epochs[-1]["train/loss"] < epochs[0]["train/loss"]


@every_trainer
def test_its_checkpoint_loads_and_predicts_or_samples(case, tmp_path):
    if case.data == "chats":
        model = load(tune(None, chat_spec_of(case, tmp_path, epochs=0.2), tmp_path).latest)
        assert [type(text) for text in model.predict(["red", "blue"], max_new_tokens=2).tolist()] == [str, str]
        return
    model = load(train_quickly(None, spec_of(case, epochs=0.2), tmp_path).latest, trust_code=True)
    if case.metric == "val/cost":
        instance = Instance("square", np.array([[0, 0], [0, 3], [4, 3], [4, 0]]), np.array([0, 5, 5, 5]), capacity=5)
        assert model.solve(instance).cost == 2 * (3 + 5 + 4)
        return
    if case.metric == "val/return":
        actions = Homing(**case.trainer["environment_args"]).action_space
        assert [actions.contains(action) for action in model.predict([[-1], [0], [1]])] == [True] * 3
        return
    rows, *shape = BUILTINS[case.data]["x"]
    if case.metric == "val/sample_distance":
        assert model.sample(3).shape == (3, *shape)
    if case.trainer["kind"] != "gan":
        assert len(model.predict_dataset(case.data)) == rows
