import sys

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from examples.control.make_data import mixed_file
from paceline.spec import JobSpec, SpecError, validate
from paceline.spec.training.networks import MlpSpec
from paceline_trainers import load
from paceline_trainers.data.world import World
from paceline_trainers.engine import TrainingError
from paceline_trainers.engine.checkpoints import load_state
from paceline_trainers.families.off_policy.networks import SquashedPolicy
from paceline_trainers.families.off_policy.transitions import look_ahead
from tests.harness.results import largest_difference
from tests.trainers import worlds
from tests.trainers.jobs import dataset, train
from tests.trainers.test_export import assert_agrees, exported


def agent(environment, data=None, **options):
    trainer = {"kind": "off_policy", "environment": environment, "network": {"hidden": [32]}, "steps_per_epoch": 40}
    spec = {"trainer": trainer | {"validation_episodes": 2} | options, "epochs": 1, "batch_size": 64}
    return spec | ({"code": worlds.__file__} if ":" in (environment or "") else {}) | ({"data": data} if data else {})


def transitions(rows=20, **changes):
    """Of CartPole's shapes."""
    random = np.random.default_rng(0)
    states, ends = random.normal(size=(rows + 1, 4)).astype(np.float32), np.arange(rows) % 7 == 6
    arrays = {"observations": states[:-1], "actions": np.arange(rows) % 2, "rewards": np.arange(rows) % 3.0}
    arrays |= {"next_observations": states[1:], "terminated": ends, "truncated": np.zeros(rows, bool)}
    return {name: values for name, values in (arrays | changes).items() if values is not None}


@given(st.lists(st.tuples(st.integers(-9, 9), st.sampled_from("--tx")), min_size=1), st.integers(1, 6), st.floats(0, 1))
def test_looking_ahead_stops_at_an_end_and_bootstraps_unless_it_terminated(steps, ahead, discount):
    rewards, ends = map(np.array, zip(*steps, strict=True))
    for first, found in enumerate(zip(*look_ahead(rewards, ends == "t", ends != "-", ahead, discount), strict=True)):
        total, weight = 0, 1
        for last in range(first, min(first + ahead, len(steps))):
            total, weight = total + weight * rewards[last], weight * discount
            if ends[last] != "-":
                break
        assert found == pytest.approx((last, total, 0 if ends[last] == "t" else weight), abs=1e-9)


@pytest.mark.parametrize("method", ["dqn", "awr", "awac"])
@pytest.mark.parametrize(("ends", "values"), [(False, [2, 2]), (True, [1.5, 1])], ids=["cut off", "terminated"])
def test_a_time_limit_bootstraps_and_a_termination_does_not(method, ends, values, tmp_path):
    options = {"environment_args": {"ends": ends}, "max_episode_steps": 2, "discount": 0.5, "target_decay": 0.5}
    spec = agent("worlds:Treadmill", method=method, steps_per_epoch=300, collectors=2, critic_steps=1, **options)
    spec["trainer"] |= {"warmup_steps": 20, "collect_steps": 1}
    critic = load(train(None, spec | {"optimizer": {"lr": 0.03}}, tmp_path).latest, trust_code=True).trainer.critic
    np.testing.assert_allclose(critic(torch.eye(2)).detach().mean((0, 2)), values, atol=0.05)


def test_the_buffer_holds_the_true_last_observation_of_an_episode(tmp_path):
    spec = agent("worlds:Treadmill", max_episode_steps=2, return_steps=1, warmup_steps=100, discount=0.5)
    rows = load_state(train(None, spec, tmp_path).latest)["trainer"]["replay"]["rows"]
    assert {(now, after, discount) for now, after, _, _, discount in rows.tolist()} == {(0, 1, 0.5), (1, 1, 0.5)}


def test_dqn_acts_at_random_with_the_chance_epsilon(tmp_path):
    """The network hardly changes. ε falls from 1 to 0.2 in the first half, and half of the draws are greedy anyway."""
    options = {"final_epsilon": 0.2, "exploration_fraction": 0.5, "warmup_steps": 0, "return_steps": 1}
    spec = agent("CartPole-v1", steps_per_epoch=4000, collect_steps=10, critic_steps=1, **options)
    latest = train(None, spec | {"optimizer": {"lr": 1e-12}}, tmp_path).latest
    rows = load_state(latest)["trainer"]["replay"]["rows"].numpy()
    is_other = rows[:, 8] != load(latest).predict(rows[:, :4])
    assert is_other.reshape(4, -1).mean(1) == pytest.approx([0.4, 0.2, 0.1, 0.1], abs=0.04)


def test_the_squashed_gaussian_has_the_density_that_torch_gives_it():
    policy = SquashedPolicy(MlpSpec(hidden=[8]), 3, World(observation_shape=(3,), action_shape=(2,)))
    actions, log_probability = policy.draw(states := torch.linspace(-1, 1, 60).view(20, 3))
    mean, log_std = policy(states)
    expected = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()).log_prob(actions).sum(1)
    torch.testing.assert_close(log_probability, expected, atol=0.01, rtol=0)


def test_the_greedy_return_is_what_the_checkpoint_earns_in_gymnasium(tmp_path):
    recorder = train(None, agent("Pendulum-v1", max_episode_steps=20), tmp_path)
    model, environment, total = load(recorder.latest), gymnasium.make("Pendulum-v1"), 0
    for seed in (1_000_000, 1_000_001):
        observation, _ = environment.reset(seed=seed)
        for _ in range(20):
            observation, reward, *_ = environment.step(model.predict([observation])[0])
            total += reward
    assert recorder.epochs[0]["val/return"] == pytest.approx(total / 2, rel=1e-4)


def test_a_real_environment_resumes_in_mid_episode(tmp_path):
    spec = agent("CartPole-v1", steps_per_epoch=200, warmup_steps=40)
    whole, before = train(None, spec, tmp_path), train(None, spec, tmp_path, None, 30)
    assert any(len(actions) for _, actions, *_ in load_state(before.latest)["trainer"]["collectors"]["episodes"])
    after = train(None, before.spec, tmp_path, before.latest)
    assert (largest_difference(after.weights, whole.weights), after.epochs, after.events) == (0, whole.epochs, [])


def test_an_environment_that_does_not_replay_starts_a_new_episode_and_says_so(tmp_path):
    before = train(None, agent("worlds:Homing", environment_args={"replays": False}), tmp_path, None, 10)
    after = train(None, before.spec, tmp_path, before.latest)
    (event,) = after.events
    assert "does not replay the same way from its seed, so a new episode starts" in event
    assert after.epochs[0]["train/environment_steps"] == 40


def test_each_part_takes_its_own_number_of_steps(tmp_path):
    spec = agent("worlds:Homing-v0", steps_per_epoch=10, warmup_steps=0, critic_steps=3, policy_steps=2)
    optimizers = load_state(train(None, spec, tmp_path).latest)["optimizers"]
    assert {name: int(each["state"][1]["step"]) for name, each in optimizers.items()} == {"critic": 30, "policy": 20}


@pytest.mark.parametrize("method", ["awr", "awac", "crr"])
@pytest.mark.parametrize("discrete", [True, False])
def test_a_file_teaches_its_best_action_and_not_its_commonest(method, discrete, tmp_path):
    """One step an episode, and no environment. A fifth of the actions are the sign of the observation, and pay."""
    random = np.random.default_rng(0)
    signs, good = random.choice([-1, 1], 500), random.random(500) < 0.2
    actions = np.where(good, signs, -signs) if discrete else np.where(good, signs, -signs) * random.uniform(4, 5, 500)
    states = dict.fromkeys(("observations", "next_observations"), signs[:, None] * 1000.0 + 50000)
    file = dataset(tmp_path, **transitions(500, actions=actions, rewards=good * 1.0, terminated=np.ones(500), **states))
    spec = agent(None, file, method=method, steps_per_epoch=150) | {"optimizer": {"lr": 0.01}}
    assert np.sign(load(train(None, spec, tmp_path).latest).predict([[49_000], [51_000]])).tolist() == [-1, 1]


def test_a_file_and_collectors_resume_together(tmp_path):
    mixed_file("Pendulum-v1", tmp_path / "mixed.npz", seed=0, rows=400)
    spec = agent("Pendulum-v1", str(tmp_path / "mixed.npz"), method="awac", collectors=2, max_episode_steps=9)
    whole, before = train(None, spec, tmp_path), train(None, spec, tmp_path, None, 30)
    assert largest_difference(train(None, before.spec, tmp_path, before.latest).weights, whole.weights) == 0
    assert whole.epochs[0]["train/environment_steps"] == 40


def test_transitions_as_other_tools_save_them_give_the_same_model(tmp_path):
    clean = transitions()
    other = {
        "Obs": clean["observations"].astype(">f8"),
        "action": clean["actions"][:, None].astype(np.float32),
        "reward": clean["rewards"][:, None].astype(np.int8),
        "next_obs": np.asfortranarray(clean["next_observations"]),
        "terminals": clean["terminated"].astype(np.float32),
        "timeouts": clean["truncated"][:, None].astype(np.uint8),
        "infos": np.zeros(3),
    }
    specs = (agent("CartPole-v1", dataset(tmp_path, **arrays), steps_per_epoch=5) for arrays in (clean, other))
    assert largest_difference(*(train(None, spec, tmp_path).weights for spec in specs)) == 0


@pytest.mark.parametrize("environment", ["Pendulum-v1", "Blackjack-v1"])
def test_the_exported_policy_takes_raw_observations_and_gives_actions(environment, tmp_path):
    model, session = exported(agent(environment, max_episode_steps=5), tmp_path)
    (spaces := gymnasium.make(environment)).observation_space.seed(0)
    rows = np.array([spaces.observation_space.sample() for _ in range(20)], np.float32)
    actions = model.predict(rows)
    assert all(map(spaces.action_space.contains, actions))
    assert_agrees(session, rows, actions)
    assert list(model.report(dataset(tmp_path, x=rows))) == ["prediction"]


def test_a_warm_start_keeps_the_network_and_the_scaling_of_a_job_on_a_file(tmp_path):
    first = train(None, agent("CartPole-v1", dataset(tmp_path, **transitions()), method="awac"), tmp_path)
    spec = agent("CartPole-v1", method="awac", network="auto", warmup_steps=100) | {"warm_start": str(first.latest)}
    second = train(None, spec, tmp_path)
    assert largest_difference(second.weights, first.weights) == 0
    assert second.epochs[0]["val/return"] == first.epochs[0]["val/return"]


UNFIT = {
    'no environment "CartPol-v1". Did you mean "CartPole-v1"': agent("CartPol-v1"),
    "dqn needs discrete actions, and those of Pendulum-v1 are continuous": agent("Pendulum-v1", method="dqn"),
    "sac needs continuous actions": agent("CartPole-v1", method="sac"),
    "final_epsilon.*the method is sac": agent("Pendulum-v1", final_epsilon=0.1),
    "environment_args.*gravity": agent("CartPole-v1", environment_args={"gravity": 3}),
    "LunarLander-v3 needs a package that this worker lacks: Box2D": agent("LunarLander-v3"),
    "unsupported observation space Dict": agent("worlds:with_a_dict"),
    "unsupported observation space: images": agent("worlds:with_pictures"),
    "unsupported action space MultiBinary": agent("worlds:with_buttons"),
    r"observation of shape \(1,\); its observation space has the shape \(3,\)": agent("worlds:with_another_shape"),
    "a reward that is not finite": agent("worlds:with_no_reward"),
}


@pytest.mark.parametrize(("cause", "spec"), UNFIT.items(), ids=UNFIT)
def test_an_environment_that_does_not_fit_is_named(cause, spec, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "Box2D", None)
    with pytest.raises(TrainingError, match=cause):
        train(None, spec, tmp_path)


MISSHAPEN = {
    "lacks truncated": {"truncated": None},
    r"rewards has the shape \(19,\)": {"rewards": np.zeros(19)},
    r"next_observations has the shape \(20, 3\)": {"next_observations": np.zeros((20, 3))},
    r"rows of shape \(3,\), but CartPole-v1 has \(4,\)": dict.fromkeys(
        ["observations", "next_observations"], np.zeros((20, 3))
    ),
    "holds 2 in row 2.*the actions 0 to 1": {"actions": np.arange(20)},
    "holds 0.5 in row 0.*true or false": {"terminated": np.full(20, 0.5)},
    "rewards.*row 3": {"rewards": np.where(np.arange(20) == 3, np.nan, 0)},
    "holds text": {"actions": np.array(["left"] * 20)},
}


@pytest.mark.parametrize(("cause", "changes"), MISSHAPEN.items(), ids=MISSHAPEN)
def test_transitions_that_do_not_fit_are_named(cause, changes, tmp_path):
    with pytest.raises(TrainingError, match=cause) as caught:
        train(None, agent("CartPole-v1", dataset(tmp_path, **transitions(**changes))), tmp_path)
    assert caught.value.kind == "data"


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        (agent(None), "trainer.environment"),
        (agent("CartPole-v1", "logs", method="dqn"), "trainer.method"),
        (agent("CartPole-v1", method="dqn", policy_steps=2), "trainer.policy_steps"),
        (agent("CartPole-v1", collectors=0), "trainer.collectors"),
        (agent("CartPole-v1", {"validation": "logs"}), "data.validation"),
        ({"trainer": {"kind": "routing"}, "data": "instances"}, "data.train"),
        ({"trainer": {"kind": "routing", "method": "pomo", "memory_efficient": True}}, "trainer.memory_efficient"),
    ],
)
def test_a_spec_that_cannot_work_is_refused_by_its_field(spec, field):
    with pytest.raises(SpecError) as caught:
        validate(JobSpec, spec)
    assert list(caught.value.problems) == [field]
