"""Generative jobs as their users meet them: the data that goes in, the samples that come out, and the refusals."""

import base64
import csv
import io
from datetime import date, timedelta

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from paceline.errors import PacelineError
from paceline.formats.artifacts.rendering import render
from paceline.spec import SpecError
from paceline.spec.training.networks import AutoNetwork
from paceline_trainers import export, load
from paceline_trainers.engine import TrainingError
from paceline_trainers.families.generative.networks import choose, maker, reader
from paceline_trainers.families.generative.spaces import space_of
from tests.trainers.jobs import dataset, train, written, zipped
from tests.trainers.ranks import Recorder

TRAINERS = {
    "vae": {"kind": "vae"},
    "gan": {"kind": "gan"},
    "vae_gan": {"kind": "vae_gan"},
    "contrastive_divergence": {"kind": "energy", "langevin_steps": 2, "fresh_share": 0.5},
    "score_matching": {"kind": "energy", "method": "score_matching", "langevin_steps": 1, "levels": 4},
}
every_trainer = pytest.mark.parametrize("trainer", TRAINERS.values(), ids=TRAINERS)
PIXELS = np.random.default_rng(0).integers(0, 256, (12, 9, 10, 3), dtype=np.uint8)


def shop(rows=600):
    """A flat costs about 1,000 and a house about 5,000. A fifth of the ages are missing."""
    random = np.random.default_rng(0)
    lines = ["price,label,rooms,sold,garden,age,tax,note"]
    for house in random.random(rows) < 0.3:
        price, day = random.normal(5000 if house else 1000, 100), date(2024, 1, 1) + timedelta(int(random.integers(90)))
        age = "" if random.random() < 0.2 else random.integers(1, 80)
        kind, garden = ("house", "Yes") if house else ("flat", "No")
        note = random.choice(["=1+1", "plain", ""])
        lines.append(f"{price:.2f},{kind},{random.integers(1, 6)},{day},{garden},{age},0.19,{note}")
    return "\n".join(lines) + "\n"


def model_of(trainer, data, folder, **more):
    return load(train(None, {"trainer": trainer, "data": data, "epochs": 1} | more, folder).latest, trust_code=True)


def sampled_csv(model, folder, rows=500, label=None):
    model.sampler().write(folder / "new.csv", rows, 0, label)
    with (folder / "new.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_tables_own_rows_come_back_from_the_space_as_they_were_written(tmp_path):
    model = model_of({"kind": "vae"}, data := written({"shop.csv": shop(100)}, tmp_path), tmp_path)
    points = space_of(model.data)(model.data.inputs.encoder()(torch.from_numpy(model.inputs(data))))
    model.trainer.sample = lambda _: points
    expected = list(csv.DictReader(io.StringIO(shop(100).replace("=1+1", "'=1+1"))))
    for ours, theirs in zip(sampled_csv(model, tmp_path, 100), expected, strict=True):
        assert float(ours.pop("price")) == pytest.approx(float(theirs.pop("price")), abs=0.06)
        assert list(ours.items()) == list(theirs.items())


@every_trainer
def test_a_table_comes_back_with_its_columns_units_and_categories(trainer, tmp_path):
    rows = sampled_csv(model_of(trainer, written({"shop.csv": shop()}, tmp_path), tmp_path), tmp_path)
    assert list(rows[0]) == ["price", "label", "rooms", "sold", "garden", "age", "tax", "note"]
    found = {name: {row[name] for row in rows} for name in rows[0]}
    assert found["label"] <= {"flat", "house"}
    assert found["garden"] <= {"Yes", "No"}
    assert found["rooms"] <= set("12345")
    assert found["tax"] == {"0.19"}
    assert found["age"] <= {"", *map(str, range(1, 80))}
    assert all(date(2024, 1, 1) <= date.fromisoformat(day) < date(2024, 4, 1) for day in found["sold"])
    assert all(500 < float(price) < 5500 for price in found["price"])


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["vae", "gan"])
def test_a_conditional_model_draws_the_class_that_is_asked_for(kind, tmp_path):
    trainer = {"kind": kind, "conditional": True, "min_steps_per_epoch": 1200 if kind == "gan" else 300}
    model = model_of(trainer, written({"shop.csv": shop()}, tmp_path), tmp_path, batch_size=32)
    for label, price in (("House", 5000), ("flat", 1000)):
        rows = model.sample(300, label=label)
        assert rows.dtype.names[:3] == ("price", "label", "rooms")
        assert set(rows["label"]) == {label.lower()}
        assert np.median(rows["price"]) == pytest.approx(price, abs=500)
    assert (model.sample(5000)["label"] == "house").mean() == pytest.approx(shop().count("house") / 600, abs=0.02)
    with pytest.raises(PacelineError, match=r'no class "hose"; did you mean "house".*flat, house'):
        model.sample(1, label="hose")


@pytest.mark.parametrize(
    "x",
    [
        PIXELS,
        PIXELS[..., 0],
        PIXELS.transpose(0, 3, 1, 2),
        PIXELS[..., 0] / 255,
        PIXELS[:, :2, :3, 0] * -7.5,
        PIXELS[:, 0, 0, 0].astype("i4"),
    ],
    ids=["colour", "grey", "channels first", "floats", "matrices", "one number"],
)
def test_arrays_come_back_in_their_own_shape_type_and_units(x, tmp_path):
    model = model_of({"kind": "gan"}, dataset(tmp_path, x=x), tmp_path)
    assert model.data.has_images == (x[0].size >= 90)
    samples = model.sample(5)
    assert (samples.shape, samples.dtype) == ((5, *x.shape[1:]), x.dtype)
    points = model.trainer.space(model.data.inputs.encoder()(torch.from_numpy(x)))
    trained_on = np.isclose(model.trainer.space.as_data(points), x, atol=1e-3).reshape(12, -1).all(1)
    assert trained_on.sum() >= 11  # the held-out row may lie outside the training rows' range


@every_trainer
def test_images_give_pictures_for_each_epoch_and_a_png(trainer, tmp_path):
    files = {}
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
        files[f"only/{number}.png"] = png.getvalue()
    spec = {"trainer": trainer, "data": {"train": written({"a.zip": zipped(files)}, tmp_path)}, "epochs": 2}
    recorder = train(None, spec | {"optimizer": {"name": "SGD", "lr": 1e-30}}, tmp_path)
    for name in ["samples", *(["reconstructions"] if "vae" in trainer["kind"] else [])]:
        # The weights have not moved, so only other noise could change the picture.
        assert recorder.figures[name] == recorder.figures[f"{name}-epoch-001"] == recorder.figures[f"{name}-epoch-002"]
        assert Image.open(io.BytesIO(render(f"{name}.png", 1, recorder.figures[name]))).width > 300
    assert Image.open(io.BytesIO(base64.b64decode(recorder.figures["samples"].image))).size == (10 * 11 - 1, 8 * 10 - 1)

    model = load(recorder.latest)
    model.sampler().write(tmp_path / "new.PNG", 4, 3, None)
    model.sampler().write(tmp_path / "new.npy", 4, 3, None)
    second = np.asarray(Image.open(tmp_path / "new.PNG"))[:9, 11:].astype(int)
    assert np.abs(second - np.load(tmp_path / "new.npy")[1]).max() <= 1
    with pytest.raises(PacelineError, match=r"go into \.npy or \.png, and not into new\.csv"):
        model.sampler().write(tmp_path / "new.csv", 4, 0, None)


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 70), st.integers(1, 70))
def test_the_networks_fit_an_image_of_any_size(channels, height, width):
    spec = choose(AutoNetwork(), shape := (channels, height, width))
    made = maker(spec, shape, 5)(torch.zeros(2, 5))
    assert (made.shape, reader(spec, shape, 3)(made).shape) == ((2, *shape), (2, 3))


def test_a_seed_decides_the_samples_and_more_rows_keep_the_first(tmp_path):
    model, state = model_of({"kind": "gan"}, "builtin:wine", tmp_path), torch.get_rng_state()
    many = model.sample(300, seed=7)
    assert np.array_equal(many[:10], model.sample(10, seed=7))
    assert len(np.unique(np.concatenate([many, model.sample(300, seed=8)]), axis=0)) == 600
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vae", "vae_gan", "contrastive_divergence", "score_matching"])
def test_predict_and_onnx_give_codes_or_energies(name, tmp_path):
    codes = {"latent": 5} if "vae" in name else {}
    model = model_of(
        TRAINERS[name] | codes | ({"conditional": True} if name == "vae" else {}), "builtin:digits", tmp_path
    )
    ours = model.predict_dataset("builtin:digits")
    assert ours.shape == ((1797, 5) if codes else (1797,))
    export(model, tmp_path / "model.onnx")
    (theirs,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"input": model.inputs("builtin:digits")}
    )
    assert np.allclose(theirs.reshape(ours.shape), ours, rtol=1e-4, atol=1e-4 * np.abs(ours).max())


OWN = """
import math, torch
from torch import nn

def judge(shape, outputs, width=8):
    first = nn.Linear(math.prod(shape), width)
    return nn.Sequential(nn.Flatten(), first, nn.ELU(inplace=True), nn.Linear(width, outputs))

def make(shape, inputs, extra=0):
    return nn.Linear(inputs, math.prod(shape) + extra)

def noise(folder):
    return list(torch.rand(20, 1, 6, 6) * 4)
"""


def test_own_networks_and_an_own_dataset(tmp_path):
    code = written({"own.py": OWN}, tmp_path)
    trainer = {"kind": "vae_gan", "encoder": "own:judge", "decoder": "own:make", "feature_layer": "1"}
    trainer["discriminator"] = {"factory": "own:judge", "args": {"width": 3}}
    model = model_of(trainer, {"dataset": "own:noise"}, tmp_path, code=code)
    assert model.trainer.discriminator[1].weight.shape == (3, 36)
    samples = model.sample(50)
    assert (samples.shape, 0 <= samples.min() < 2 < samples.max() <= 4) == ((50, 1, 6, 6), True)
    energy = model_of(TRAINERS["score_matching"] | {"network": "own:judge"}, "builtin:wine", tmp_path, code=code)
    assert energy.trainer.network[1].weight.shape == (8, 14)

    with pytest.raises(TrainingError, match=r"feature_layer .* Choose from: 0, 1, 2, 3"):
        model_of(trainer | {"feature_layer": None}, "builtin:wine", tmp_path, code=code)
    wrong = {"kind": "gan", "generator": {"factory": "own:make", "args": {"extra": 1}}}
    with pytest.raises(TrainingError, match=r"own:make gives the shape \(128, 14\), and must give \(128, 13\)"):
        model_of(wrong, "builtin:wine", tmp_path, code=code)


def test_a_warm_start_takes_the_earlier_networks(tmp_path):
    spec = {"trainer": {"kind": "gan", "latent": 3, "network": {"hidden": [7]}}, "data": "builtin:wine", "epochs": 1}
    first = train(None, spec, tmp_path)
    more = {"trainer": "gan", "warm_start": str(first.latest), "optimizer": {"name": "SGD", "lr": 1e-30}}
    second = train(None, spec | more, tmp_path)
    assert all(torch.equal(each, second.weights[key]) for key, each in first.weights.items())


@every_trainer
def test_a_model_that_blows_up_ends_as_diverged_and_keeps_its_last_good_checkpoint(trainer, tmp_path, monkeypatch):
    saved = []
    monkeypatch.setattr(Recorder, "checkpoint", lambda _, checkpoint: saved.append(checkpoint))
    # The rate is harmless in the first epoch, and ruinous in the second.
    schedule = {"kind": "torch", "name": "ExponentialLR", "args": {"gamma": 1e16}}
    spec = {"trainer": trainer, "data": "builtin:wine", "batch_size": 5, "epochs": 3, "schedule": schedule}
    with pytest.raises(TrainingError) as caught:
        train(None, spec | {"optimizer": {"name": "SGD", "lr": 1e-4}, "checkpoint": {"every_epochs": 1}}, tmp_path)
    assert caught.value.kind == "diverged"
    assert [each.epoch for each in saved] == [1]
    assert np.isfinite(load(saved[-1].folder).sample(20)).all()


def test_an_energy_gap_over_a_thousand_is_divergence(tmp_path):
    trainer = TRAINERS["contrastive_divergence"] | {"alpha": 0, "step_size": 1e-9}
    with pytest.raises(TrainingError, match=r"the data's energy is -?\d+.* that of the negatives"):
        model_of(trainer, "builtin:wine", tmp_path, epochs=20, optimizer={"lr": 0.1})


def test_what_cannot_work_is_refused_with_the_reason(tmp_path):
    conditional = {"kind": "gan", "conditional": True}
    for trainer, data, message in [
        (conditional, dataset(tmp_path, x=PIXELS), "needs both inputs and a target"),
        (conditional, "builtin:diabetes", "needs classes, and .* holds quantities"),
        ({"kind": "vae", "likelihood": "bernoulli"}, "builtin:wine", r"values in \[0, 1\], and the data runs from 0"),
        ({"kind": "vae", "network": "cnn"}, "builtin:wine", "the cnn network needs images"),
    ]:
        with pytest.raises((TrainingError, SpecError), match=message):
            model_of(trainer, data, tmp_path)
    with pytest.raises(PacelineError, match="a supervised model cannot draw samples"):
        model_of("supervised", "builtin:wine", tmp_path).sample(1)
    gan = model_of("gan", "builtin:wine", tmp_path)
    for call, message in [
        (lambda: gan.predict_dataset("builtin:wine"), "paceline sample"),
        (lambda: gan.sample(1, label=0), "knows no classes"),
        (lambda: gan.sample(0), "ask for 1 to"),
        (lambda: gan.sample(10**12), "ask for 1 to"),
    ]:
        with pytest.raises(PacelineError, match=message):
            call()


def test_bernoulli_takes_a_table_of_zeros_and_ones(tmp_path):
    x = (np.random.default_rng(0).random((400, 2)) < [0.1, 0.7]).astype(np.float32)
    model = model_of({"kind": "vae", "likelihood": "bernoulli"}, dataset(tmp_path, x=x), tmp_path, epochs=15)
    samples = model.sample(2000)
    assert set(samples.flat) == {0, 1}
    assert samples.mean(0) == pytest.approx([0.1, 0.7], abs=0.06)
