# An energy-based model of Fashion-MNIST, trained against its own samples.
name: fashion-contrastive-divergence
trainer: {kind: energy}
data:
  train: /usr/share/datasets/fashion-mnist/train-*
  validation: /usr/share/datasets/fashion-mnist/t10k-*
epochs: 2
