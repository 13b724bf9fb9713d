import json

import pytest

from paceline.spec import JobSpec, SpecError, parse_yaml, validate

WGAN = "{kind: gan, method: wgan_gp}"


def read(trainer, more=""):
    return validate(JobSpec, parse_yaml(f"trainer: {trainer}\ndata: builtin:digits\n{more}".encode()))


@pytest.mark.parametrize("trainer", ["vae", "gan", WGAN, "vae_gan", "energy", "{kind: energy, method: Score_Matching}"])
@pytest.mark.parametrize("more", ["", "epochs: 2\nema_decay: null\nclip_norm: null\noptimizer: SGD"])
def test_a_stored_spec_reads_back_the_same(trainer, more):
    spec = read(trainer, more)
    assert validate(JobSpec, json.loads(spec.model_dump_json())) == spec


def test_a_kinds_defaults_fill_only_what_the_spec_leaves_out():
    plain = read("gan")
    assert (plain.optimizer.name, plain.precision, plain.trainer.min_steps_per_epoch) == ("Adam", "fp32", 300)
    assert plain.ema_decay

    spec = read("gan", "epochs: 3\nema_decay: null\noptimizer: {lr: 0.5}\nparts: {generator: {optimizer: {lr: 0.25}}}")
    own = spec.parts["generator"].optimizer
    assert (spec.optimizer.lr, own.lr, spec.ema_decay, spec.trainer.min_steps_per_epoch) == (0.5, 0.25, None, 1)
    assert spec.optimizer.args["betas"] == own.args["betas"] == plain.optimizer.args["betas"]
    assert "betas" not in read("gan", "optimizer: SGD").optimizer.args


@pytest.mark.parametrize(
    ("more", "rates"),
    [
        ("", [3e-4, 2e-3]),
        ("parts: {discriminator: {clip_norm: 1}}", [3e-4, 2e-3]),
        ("parts: {discriminator: {optimizer: {lr: 0.5}}}", [3e-4, 0.5]),
        ("optimizer: {lr: 0.5}", [0.5, 0.5]),
    ],
)
def test_a_wasserstein_critic_is_quicker_unless_the_spec_sets_its_rate(more, rates):
    assert [read(WGAN, more).part(name).optimizer.lr for name in ("generator", "discriminator")] == rates


@pytest.mark.parametrize(
    ("trainer", "more", "field", "message"),
    [
        ("gan", "optimizer: {lr: auto}", "optimizer.lr", "survey"),
        ("gan", "parts: {critic: {}}", "parts.critic", "generator, discriminator"),
        ("gan", "best: val/loss", "best.metric", "val/sample_distance"),
        ("{kind: gan, method: wgan}", "", "trainer.method", 'did you mean "wgan_gp"'),
        ("{kind: gan, critic_steps: 0}", "", "trainer.critic_steps", "greater than or equal to 1"),
        ("{kind: gan, network: resnet}", "", "trainer.network", "mlp or cnn"),
        ("{kind: vae, network: 'mine:build'}", "", "trainer.network", "trainer.encoder, trainer.decoder"),
        ("{kind: vae, beta: -1}", "", "trainer.beta", "greater than or equal to 0"),
        ("{kind: vae_gan, conditional: true}", "", "trainer.conditional", "unknown key"),
        ("{kind: energy, levels: 5}", "", "trainer.levels", "only to score_matching"),
        ("{kind: energy, method: score_matching, max_sigma: 1, min_sigma: 2}", "", "trainer.max_sigma", "above"),
    ],
)
def test_what_cannot_work_is_refused_at_submit(trainer, more, field, message):
    with pytest.raises(SpecError) as caught:
        read(trainer, more)
    assert message in caught.value.problems[field]
