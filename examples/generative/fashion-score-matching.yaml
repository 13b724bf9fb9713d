# An energy-based model of Fashion-MNIST, trained by denoising.
name: fashion-score-matching
trainer: {kind: energy, method: score_matching}
data:
  train: /usr/share/datasets/fashion-mnist/train-*
  validation: /usr/share/datasets/fashion-mnist/t10k-*
epochs: 14
