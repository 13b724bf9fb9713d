"""What every registered trainer must do. A new family joins by adding its cases to CASES."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from sklearn.datasets import load_diabetes, load_digits

from paceline.formats.roles import BUILTINS
from paceline.spec import KINDS, JobSpec
from paceline.spec.watches import HIGHER_IS_BETTER
from paceline_trainers import load
from paceline_trainers.families import FAMILIES
from tests.harness.compose import ROOT
from tests.harness.results import largest_difference
from tests.trainers.jobs import dataset, train, train_quickly
from tests.trainers.ranks import on_ranks


@dataclass(frozen=True)
class Case:
    trainer: dict
    data: str
    metric: str
    bound: float
    """The metric gets above it or, if lower is better, below."""
    more: dict = field(default_factory=dict)
    epochs: int = 4


def supervised(**network):
    return {"kind": "supervised", "network": {"dropout": 0.1, **network}}


def generative(kind, data, bound, epochs=4, **options):
    """Untrained, each gives samples that are at least half as far again from the data as `bound`."""
    network = {"channels": [8], "hidden": [32]} if data == "builtin:digits" else {"hidden": [32, 32]}
    return Case({"kind": kind, "network": network, **options}, data, "val/sample_distance", bound, epochs=epochs)


def encoder(kind, method, **options):
    """With one label a class, the untrained encoders get under 0.7."""
    trainer = {"kind": kind, "method": method, "network": {"hidden": [128]}, "probe_labels": 1, **options}
    return Case(trainer, "builtin:digits", "val/probe_accuracy", 0.7, epochs=6)


CHAINS = {"langevin_steps": 5, "fresh_share": 0.25, "buffer_size": 120}
LEVELS = {"method": "score_matching", "langevin_steps": 5, "levels": 8}
MIXUP = str(ROOT / "examples" / "custom-trainer" / "mixup.py")

CASES = {
    "mlp classification": Case(supervised(name="mlp", hidden=[64]), "builtin:digits", "val/accuracy", 0.9),
    "mlp regression": Case(supervised(name="mlp", hidden=[32]), "builtin:diabetes", "val/r2", 0.3),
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
    "infomax": encoder("multiview", "infomax"),
    "dvib": encoder("multiview", "dvib"),
    "custom": Case(
        {"kind": "custom", "factory": "mixup:Mixup"}, "builtin:digits", "val/accuracy", 0.9, {"code": MIXUP}
    ),
}

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
two_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))])


def spec_of(case, **more):
    """Batches of 50 rows in chunks of 20, 20 and 10."""
    return (
        {"trainer": case.trainer, "data": {"train": case.data}, "batch_size": 50, "chunk_size": 20} | case.more | more
    )


def test_every_kind_has_a_family_and_a_case():
    assert set(KINDS) == set(FAMILIES) == {case.trainer["kind"] for case in CASES.values()}


@every_case
@every_device
def test_it_learns_and_reports_the_metrics_that_its_spec_names(case, device, tmp_path):
    spec = spec_of(case, epochs=case.epochs, chunk_size=50, optimizer={"lr": 0.005})
    (recorder,) = on_ranks(1, train, spec, tmp_path, device=device)
    assert (recorder.epochs[-1][case.metric] >= case.bound) == case.metric.endswith(HIGHER_IS_BETTER)
    assert set(JobSpec(**recorder.spec).trainer.metric_names()) <= set(recorder.epochs[-1])


def assert_resumes(case, ranks, device, tmp_path, **more):
    """On 400 rows, an epoch has seven or eight steps, and a buffer of 120 has wrapped around before the stop."""
    x, y = {"builtin:digits": load_digits, "builtin:diabetes": load_diabetes}[case.data](return_X_y=True)
    x = x.reshape(-1, 8, 8).astype(np.uint8) if case.data == "builtin:digits" else x
    spec = spec_of(case, data={"train": dataset(tmp_path, x=x[:400], y=y[:400])}, epochs=1.5, **more)
    whole = on_ranks(ranks, train_quickly, spec, tmp_path, device=device)[0]
    before = on_ranks(ranks, train_quickly, spec, tmp_path, None, 5, device=device)[0]
    after = on_ranks(ranks, train_quickly, before.spec, tmp_path, before.latest, device=device)[0]
    assert not before.epochs
    assert largest_difference(before.weights, whole.weights) > 0
    assert largest_difference(after.weights, whole.weights) == 0
    assert after.epochs == whole.epochs


@every_case
@every_device
def test_it_resumes_in_mid_epoch_bit_for_bit(case, device, tmp_path):
    assert_resumes(case, 1, device, tmp_path)


@every_case
@two_devices
def test_it_resumes_bit_for_bit_on_two_ranks(case, device, tmp_path):
    assert_resumes(case, 2, device, tmp_path)


@every_device
def test_bf16_resumes_bit_for_bit(device, tmp_path):
    assert_resumes(CASES["mlp classification"], 1, device, tmp_path, precision="bf16")


@every_case
@two_devices
def test_one_rank_agrees_with_two_after_thirty_steps_of_sgd(case, device, tmp_path):
    steps_an_epoch = -(-round(BUILTINS[case.data]["x"][0] * 0.9) // 50)
    spec = spec_of(case, epochs=30 / steps_an_epoch, optimizer={"name": "SGD", "lr": 0.02}, precision="fp32")
    one, two = (on_ranks(ranks, train_quickly, spec, tmp_path, device=device)[0] for ranks in (1, 2))
    assert one.saved[-1].step == two.saved[-1].step == 30
    assert largest_difference(one.weights, two.weights) < 1e-5


@every_case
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


@every_case
def test_its_checkpoint_loads_and_predicts_or_samples(case, tmp_path):
    model = load(train_quickly(None, spec_of(case, epochs=0.2), tmp_path).latest, trust_code=True)
    rows, *shape = BUILTINS[case.data]["x"]
    if case.metric == "val/sample_distance":
        assert model.sample(3).shape == (3, *shape)
    if case.trainer["kind"] != "gan":
        assert len(model.predict_dataset(case.data)) == rows
