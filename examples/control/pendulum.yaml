# Soft actor-critic, as Pendulum's actions are continuous. 8,000 steps take about a minute on a CPU.
name: pendulum
trainer:
  kind: off_policy
  environment: Pendulum-v1
epochs: 4
