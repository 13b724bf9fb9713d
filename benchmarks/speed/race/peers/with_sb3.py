from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.speed.race.peers.contest import OPTIONS, Clock

ours = OPTIONS.trainer
shared = {"train_freq": ours["collect_steps"], "gradient_steps": ours["critic_steps"], "buffer_size": 100_000}
shared |= {"learning_starts": 0, "learning_rate": 1e-3, "batch_size": OPTIONS.batch_size, "device": "cpu"}
kind = DQN if ours["method"] == "dqn" else SAC
model = kind("MlpPolicy", ours["environment"], policy_kwargs={"net_arch": ours["network"]["hidden"]}, **shared)
judges = make_vec_env(ours["environment"], 10)
model.learn(ours["collect_steps"])
clock, over = Clock().start(), False
while not over:
    model.learn(ours["steps_per_epoch"], reset_num_timesteps=False)
    evaluate_policy(model, judges, 10)
    over = clock.time_is_up()
clock.report(*([model.q_net] if kind is DQN else [model.actor, model.critic]))
