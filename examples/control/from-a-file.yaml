# Offline RL: this learns from logged episodes, most of them random, and uses the environment only for scoring.
# Run make_data.py first.
name: pendulum-crr
trainer:
  kind: off_policy
  method: crr
  environment: Pendulum-v1
data:
  train: ./pendulum.npz
epochs: 5
