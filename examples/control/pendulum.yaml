# Pendulum's actions are continuous, so this uses soft actor-critic. Its 8,000 steps take about a minute on a CPU.
name: pendulum
trainer:
  kind: off_policy
  environment: Pendulum-v1
epochs: 4
