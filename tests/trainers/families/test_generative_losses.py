"""Each generative loss against its definition, worked out from what the networks took and gave."""

import copy

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import distributions

from paceline_trainers import Batch, load
from paceline_trainers.families.generative.trainer import sliced_distance
from tests.harness.results import largest_difference
from tests.trainers.jobs import dataset, train, train_quickly, written

ROWS = np.random.default_rng(0).normal(size=(40, 3))
SMALL = {"network": {"hidden": [16]}}
QUICK = {"langevin_steps": 2}


def built(folder, trainer, data=None):
    """A trainer after a few steps, and a batch of all its rows."""
    data = data or dataset(folder, x=ROWS * [1, 10, 100] + 5, y=np.arange(40) % 3)
    spec = {"trainer": SMALL | trainer, "data": {"train": data, "validation_fraction": 0}, "epochs": 1}
    model = load(train_quickly(None, spec | {"batch_size": 10}, folder).latest)
    inputs = model.data.inputs.encoder()(torch.from_numpy(model.inputs(data)))
    torch.manual_seed(0)
    return model.trainer, Batch(inputs=inputs, targets=torch.arange(len(inputs)) % 3)


def calls_of(network):
    """A list that gets each call's input and output."""
    calls = []
    network.register_forward_hook(lambda _, given, got: calls.append((given[0].detach(), got.detach().double())))
    return calls


def slopes(function, points):
    """By central differences."""
    points, steps = points.double(), 1e-6 * torch.eye(points.shape[1]).double()
    return torch.stack([(function(points + step) - function(points - step)).detach() / 2e-6 for step in steps], 1)


def kl_of(encoded):
    mean, log_variance = encoded.chunk(2, 1)
    posterior = distributions.Normal(mean, log_variance.exp().sqrt())
    return distributions.kl_divergence(posterior, distributions.Normal(0, 1)).sum(1).mean().item()


def close(expected):
    return pytest.approx(float(expected), rel=1e-4, abs=1e-5)


def test_the_bernoulli_elbo_is_of_the_grey_values_summed_over_pixels_and_beta_weighs_only_training(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 250, (30, 5, 7), dtype=np.uint8)
    trainer, batch = built(tmp_path, {"kind": "vae", "beta": 4, "network": "cnn"}, dataset(tmp_path, x=pixels))
    encoded, decoded = calls_of(trainer.encoder), calls_of(trainer.decoder)
    loss = trainer.objective(batch).parts["model"].item()
    torch.manual_seed(0)
    scored = trainer.evaluate(batch)["loss"].mean().item()
    grey, chance = pixels / 255, special.expit(decoded[0][1][:, 0].numpy())
    nats = -(grey * np.log(chance) + (1 - grey) * np.log(1 - chance)).sum() / 30
    assert loss == close(nats + 4 * kl_of(encoded[0][1]))
    assert scored == close(nats + kl_of(encoded[0][1]))


def test_a_tables_elbo_is_gaussian_in_its_numbers_and_categorical_in_its_words(tmp_path):
    words = np.arange(40) % 3
    text = "size,shade\n" + "".join(f"{7 * x + 3},{'abc'[at]}\n" for x, at in zip(ROWS[:, 0], words, strict=True))
    trainer, batch = built(tmp_path, {"kind": "vae"}, written({"t.csv": text}, tmp_path))
    decoded = calls_of(trainer.decoder)
    nats = trainer.objective(batch).metrics["reconstruction"].item()
    outputs, std = decoded[0][1].numpy(), trainer.likelihood.draw(torch.zeros(400_000, 1)).std().item()
    gaussian = stats.norm.logpdf(stats.zscore(ROWS[:, 0]), outputs[:, 0], std)
    categorical = special.log_softmax(outputs[:, 1:], 1)[np.arange(40), words]
    assert nats == pytest.approx(-(gaussian + categorical).mean(), rel=0.01)


def test_codes_are_drawn_from_the_posterior(tmp_path):
    trainer, batch = built(tmp_path, {"kind": "vae"})
    encoded, decoded = calls_of(trainer.encoder), calls_of(trainer.decoder)
    with torch.no_grad():
        trainer.encoder.head[0].bias += 2
    trainer.objective(Batch(inputs=batch.inputs.repeat(50, 1)))
    mean, log_variance = encoded[0][1].chunk(2, 1)
    assert stats.kstest(((decoded[0][0] - mean) / log_variance.exp().sqrt()).flatten(), "norm").pvalue > 0.01


def test_beta_rises_in_a_straight_line_also_across_a_resume(tmp_path):
    trainer = SMALL | {"kind": "vae", "beta": 2, "beta_ramp_epochs": 2}
    spec = {"trainer": trainer, "data": {"train": dataset(tmp_path, x=ROWS), "validation_fraction": 0}}
    before = train(None, spec | {"epochs": 3, "batch_size": 20}, tmp_path, stop_at=3)
    after = train(None, before.spec, tmp_path, before.latest)
    assert after.figures["curves"].values["train/beta"] == [0, 0.5, 1, 1.5, 2, 2]


@pytest.mark.parametrize("conditional", [False, True])
def test_the_non_saturating_losses_and_r1(conditional, tmp_path):
    trainer, batch = built(tmp_path, {"kind": "gan", "penalty": 3, "conditional": conditional})
    exact, judged = copy.deepcopy(trainer.discriminator).double(), calls_of(trainer.discriminator)

    def score(outputs):
        return outputs[:, 0] + (outputs[range(40), 1 + batch.targets] if conditional else 0)

    critic, generator = trainer.critic_objective(batch), trainer.generator_objective(batch)
    assert np.allclose(judged[0][0], stats.zscore(ROWS), atol=1e-5)
    real, fake, fooling = (score(outputs).sigmoid() for _, outputs in judged)
    r1 = slopes(lambda points: score(exact(points)), judged[0][0]).square().sum(1).mean()
    assert critic.parts["discriminator"].item() == close(-real.log().mean() - (1 - fake).log().mean() + 3 * r1)
    assert generator.parts["generator"].item() == close(-fooling.log().mean())


def test_the_wasserstein_losses_and_the_penalty_between_real_and_fake(tmp_path):
    trainer, batch = built(tmp_path, {"kind": "gan", "method": "wgan_gp", "penalty": 10})
    exact, judged = copy.deepcopy(trainer.discriminator).double(), calls_of(trainer.discriminator)
    critic, generator = trainer.critic_objective(batch), trainer.generator_objective(batch)
    (real, on_real), (fake, on_fake), (between, _), (_, fooling) = judged
    shares = (between - real) / (fake - real)
    assert torch.allclose(shares, shares[:, :1], atol=1e-2)
    assert stats.kstest(shares[:, 0], "uniform").pvalue > 0.01
    penalty = (slopes(lambda points: exact(points)[:, 0], between).norm(dim=1) - 1).square().mean()
    assert critic.parts["discriminator"].item() == close(on_fake.mean() - on_real.mean() + 10 * penalty)
    assert generator.parts["generator"].item() == close(-fooling.mean())


def test_the_three_losses_of_a_vae_gan(tmp_path):
    trainer, batch = built(tmp_path, {"kind": "vae_gan", "alpha": 0.3, "feature_layer": "body.1"})
    encoded, decoded, judged = map(calls_of, (trainer.encoder, trainer.decoder, trainer.discriminator))
    losses = trainer.objective(batch).parts
    (real, on_real), (again, _), (fake, on_fake) = judged
    assert torch.equal(again, decoded[0][1].float())
    assert torch.equal(fake, decoded[1][1].float())
    weight = trainer.discriminator.body[1].weight.detach()
    reconstruction = ((real - again) @ weight.T).square().sum(1).mean() / 2
    contest = -on_real.sigmoid().log().mean() - (1 - on_fake.sigmoid()).log().mean()
    assert losses["encoder"].item() == close(kl_of(encoded[0][1]) + reconstruction)
    assert losses["decoder"].item() == close(0.7 * reconstruction - 0.3 * contest)
    assert losses["discriminator"].item() == close(contest)


def test_the_gate_rests_the_side_that_is_ahead(tmp_path):
    trainer, _ = built(tmp_path, {"kind": "vae_gan"})
    resting = {(0.7, 0.7): [], (0.29, 1.07): [], (0.27, 1.09): [], (1.09, 0.27): []}
    resting |= {(0.27, 0.7): ["discriminator"], (0.7, 0.27): ["discriminator"]}
    resting |= {(1.09, 0.7): ["decoder"], (0.7, 1.09): ["decoder"]}
    for (real, fake), expected in resting.items():
        gates = trainer.gate({"real": torch.tensor(real), "fake": torch.tensor(fake)})
        assert [name for name, trains in gates.items() if not trains] == expected


def test_a_part_that_rests_keeps_its_weights_and_is_reported(tmp_path):
    spec = {"trainer": SMALL | {"kind": "vae_gan", "equilibrium": 50}, "data": "builtin:wine", "ema_decay": None}
    first, later = (train(None, spec | {"epochs": epochs}, tmp_path) for epochs in (1, 2))
    moved = {key.split(".")[0] for key, each in first.weights.items() if not torch.equal(each, later.weights[key])}
    assert moved == {"encoder", "decoder"}
    assert [later.epochs[-1][f"train/{part}/rested"] for part in ("encoder", "decoder", "discriminator")] == [0, 0, 1]


def test_no_loss_of_a_vae_gan_moves_another_part(tmp_path):
    # With alpha at 1 the decoder's own loss is minus the contest, which the discriminator's would cancel.
    trainer = SMALL | {"kind": "vae_gan", "alpha": 1, "margin": 100}
    spec = {"trainer": trainer, "data": "builtin:wine", "epochs": 1, "optimizer": {"name": "SGD", "lr": 0.1}}
    plain = train(None, spec | {"batch_size": 200}, tmp_path).weights
    other = train(None, spec | {"batch_size": 200, "trainer": trainer | {"alpha": 0}}, tmp_path).weights
    moved = {key.split(".")[0] for key, each in plain.items() if not torch.equal(each, other[key])}
    assert moved == {"decoder"}


def test_the_generators_updates_leave_the_discriminator_alone(tmp_path):
    spec = {"data": "builtin:wine", "epochs": 1, "batch_size": 200}
    once, thrice = (
        train(None, spec | {"trainer": SMALL | {"kind": "gan", "generator_steps": steps}}, tmp_path).weights
        for steps in (1, 3)
    )
    assert {key.split(".")[0] for key in once if largest_difference({0: once[key]}, {0: thrice[key]})} == {"generator"}


def test_the_loss_of_contrastive_divergence_and_its_langevin_step(tmp_path):
    options = {"kind": "energy", "alpha": 0.7, "step_size": 0.05, "noise": 0.2, "fresh_share": 1}
    trainer, batch = built(tmp_path, QUICK | options)
    exact, negatives = copy.deepcopy(trainer.network).double(), torch.randn(40, 3)
    loss = trainer.objective(Batch(points=batch.inputs, negatives=negatives)).parts["model"].item()
    low, high = exact(batch.inputs.double()).detach(), exact(negatives.double()).detach()
    assert loss == close((low - high + 0.7 * (low**2 + high**2)).mean())

    ends = trainer.langevin(negatives[:1].repeat(100_000, 1), 1)
    downhill = negatives[0] - 0.05 * slopes(lambda points: exact(points)[:, 0], negatives[:1])[0]
    assert (downhill - negatives[0]).abs().max() > 0.01
    assert ends.mean(0).tolist() == pytest.approx(downhill.tolist(), abs=0.002)
    assert ends.std(0).tolist() == pytest.approx([0.2] * 3, rel=0.01)


def test_most_chains_start_from_the_latest_negatives(tmp_path):
    trainer, _ = built(tmp_path, QUICK | {"kind": "energy", "buffer_size": 4, "fresh_share": 1})
    for first in (0, 3):
        trainer.chains.add(torch.arange(first, first + 3.0)[:, None].expand(3, 3))
    starts = trainer.chains.draw(torch.full((20_000, 3), -1.0), 0.05)[:, 0]
    assert starts.unique().tolist() == [-1, 2, 3, 4, 5]
    assert (starts == -1).float().mean() == pytest.approx(0.05, abs=0.005)


def test_the_loss_of_score_matching(tmp_path):
    options = {"kind": "energy", "method": "score_matching", "levels": 3, "max_sigma": 1, "min_sigma": 0.25}
    trainer, batch = built(tmp_path, QUICK | options)
    taken, energy = [], trainer.energy
    trainer.energy = lambda points, sigma: taken.append((points.detach(), sigma)) or energy(points, sigma)
    losses = trainer.evaluate(batch)["loss"]
    ((noisy, sigma),) = taken
    assert sigma.unique().tolist() == [0.25, 0.5, 1]
    assert ((noisy - batch.inputs) / sigma).std() == pytest.approx(1, abs=0.2)
    score = -torch.stack([energy(noisy + d, sigma) - energy(noisy - d, sigma) for d in 0.01 * torch.eye(3)], 1) / 0.02
    expected = sigma[:, 0] ** 2 * (score + (noisy - batch.inputs) / sigma**2).square().sum(1) / 2
    assert losses.tolist() == pytest.approx(expected.tolist(), rel=0.02, abs=0.01)
    assert torch.equal(trainer.predict(batch)[:, 0], energy(batch.inputs, torch.full((40, 1), 0.25)))


def test_annealed_sampling_of_an_exact_energy_gives_its_distribution(tmp_path):
    trainer, _ = built(tmp_path, {"kind": "energy", "method": "score_matching"})
    trainer.energy = lambda points, sigma: ((points - 1.5) ** 2 / (0.1**2 + sigma**2)).sum(1) / 2
    samples = trainer.sample(Batch(rows_wanted=torch.zeros(3000)))
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((1.5, 0.1), abs=0.01)


def test_annealed_sampling_of_images_stays_in_range_where_the_energy_has_no_floor(tmp_path):
    images = dataset(tmp_path, x=np.random.default_rng(0).integers(0, 256, (20, 8, 8), dtype=np.uint8))
    trainer, _ = built(tmp_path, {"kind": "energy", "method": "score_matching"}, images)
    trainer.energy = lambda points, sigma: -(points**4 / sigma**2).sum((1, 2, 3))
    assert trainer.sample(Batch(rows_wanted=torch.zeros(5))).abs().max() == 1


def test_the_sliced_distance_is_scipys_in_one_dimension_and_a_shifts_mean_projection_in_two():
    torch.manual_seed(0)
    few, many = torch.randn(50, 1), torch.rand(200, 1) * 3
    assert sliced_distance(few, many) == close(stats.wasserstein_distance(few[:, 0], many[:, 0]))
    points = torch.randn(100, 2)
    assert sliced_distance(points, points + torch.tensor([3.0, 4])) == pytest.approx(5 * 2 / np.pi, rel=0.1)
