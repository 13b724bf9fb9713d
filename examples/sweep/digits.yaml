name: digits-sweep
trainer: {kind: supervised, network: mlp}
data: {train: "builtin:digits", validation_fraction: 0.25}
epochs: 9
sweep:
  parameters:
    optimizer.lr: {min: 1e-5, max: 1e-1, log: true}
    batch_size: [32, 64, 128]
    trainer.network.dropout: {min: 0, max: 0.6}
  trials: 27
  halving: {min_epochs: 1, factor: 3}
  metric: val/accuracy
