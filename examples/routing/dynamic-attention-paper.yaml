# The settings of Peng et al. (2020). It takes GPU-days.
name: dynamic-attention-50
trainer:
  kind: routing
  customers: 50
  instances_per_epoch: 1280000
epochs: 30
optimizer: {name: Adam, lr: 1e-4}
schedule: constant
resources: {accelerator: cuda}
