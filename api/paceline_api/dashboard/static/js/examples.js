// Specs to start from. Each runs on a fresh service, with no upload.

export const EXAMPLES = {
  "Classify digits": `name: digits
trainer:
  kind: supervised       # picks a small CNN for images
data:
  train: builtin:digits  # or the name of a dataset of yours
epochs: 30
batch_size: 64
`,
  "Regression on a table": `name: diabetes
trainer:
  kind: supervised
  network: {name: mlp, hidden: [64], dropout: 0.1}
data:
  train: builtin:diabetes
  validation_fraction: 0.2
epochs: 100
batch_size: 32
optimizer: {name: AdamW, lr: auto}  # found by a short survey
early_stopping: {patience: 20}
`,
  "Sweep the learning rate": `name: wine-sweep
trainer: {kind: supervised}
data: {train: builtin:wine}
epochs: 9
sweep:
  parameters:
    optimizer.lr: {min: 1e-5, max: 1e-1, log: true}
    batch_size: [16, 32, 64]
  trials: 9
  halving: {min_epochs: 1, factor: 3}  # only the best trials go on
`,
  "Draw digits with a VAE": `name: digits-vae
trainer:
  kind: vae
data:
  train: builtin:digits
epochs: 30
`,
  "Draw digits with a GAN": `name: digits-gan
trainer:
  kind: gan
  conditional: true  # a row of samples for each digit
data:
  train: builtin:digits
epochs: 50
`,
  "Learn an encoder without labels": `name: digits-simclr
trainer:
  kind: contrastive
  method: simclr
data:
  train: builtin:digits  # its labels only score the encoder
`,
  "Balance a pole by reinforcement learning": `name: cartpole
trainer:
  kind: off_policy
  environment: CartPole-v1
`,
  "Plan delivery routes": `name: routes
trainer:
  kind: routing
  method: pomo
`,
};
