# Learns from logged episodes, most of them random. The environment only scores it. Run make_data.py first.
name: pendulum-crr
trainer:
  kind: off_policy
  method: crr
  environment: Pendulum-v1
data:
  train: ./pendulum.npz
epochs: 5
