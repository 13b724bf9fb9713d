# CartPole's actions are discrete, so this uses double Q-learning. Its 20,000 steps take under a minute on a CPU.
name: cartpole
trainer:
  kind: off_policy
  environment: CartPole-v1
epochs: 4
