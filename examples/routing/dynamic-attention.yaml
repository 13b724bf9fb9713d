# This takes a few minutes on a CPU. The baseline warms up in the first epoch, and is tested after every epoch.
name: dynamic-attention-20
trainer: {kind: routing, instances_per_epoch: 5120}
epochs: 4
