# The network, batch and optimizer of Kwon et al. (2020). It takes GPU-days.
name: pomo-100
trainer:
  kind: routing
  method: pomo
  customers: 100
  network: {layers: 6}
  instances_per_epoch: 100000
epochs: 2000
batch_size: 64
optimizer: {name: Adam, lr: 1e-4, args: {weight_decay: 1e-6}}
schedule: constant
resources: {accelerator: cuda}
