# A VAE-GAN on Fashion-MNIST.
name: fashion-vae-gan
trainer: {kind: vae_gan}
data:
  train: /usr/share/datasets/fashion-mnist/train-*
  validation: /usr/share/datasets/fashion-mnist/t10k-*
epochs: 6
