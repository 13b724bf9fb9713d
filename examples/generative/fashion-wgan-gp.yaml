# A Wasserstein GAN on Fashion-MNIST.
name: fashion-wgan-gp
trainer: {kind: gan, method: wgan_gp}
data:
  train: /usr/share/datasets/fashion-mnist/train-*
  validation: /usr/share/datasets/fashion-mnist/t10k-*
epochs: 2
