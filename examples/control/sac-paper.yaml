# The settings of Haarnoja et al. (2018), for a GPU. The workers need `pip install 'gymnasium[mujoco]'`.
name: half-cheetah
trainer:
  kind: off_policy
  method: sac
  environment: HalfCheetah-v5
  network: {hidden: [256, 256]}
  buffer_size: 1000000
  target_decay: 0.995
  steps_per_epoch: 10000
epochs: 300
batch_size: 256
optimizer: {name: Adam, lr: 3e-4}
schedule: constant
resources: {accelerator: cuda}
