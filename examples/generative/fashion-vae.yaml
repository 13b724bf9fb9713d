# A VAE on Fashion-MNIST, with default settings.
name: fashion-vae
trainer: {kind: vae}
data:
  train: /usr/share/datasets/fashion-mnist/train-*
  validation: /usr/share/datasets/fashion-mnist/t10k-*
epochs: 3
