# A conditional GAN, which draws the class of clothing that you ask for.
name: fashion-gan
trainer: {kind: gan, conditional: true}
data:
  train: /usr/share/datasets/fashion-mnist/train-*
  validation: /usr/share/datasets/fashion-mnist/t10k-*
epochs: 3
