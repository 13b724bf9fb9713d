# A GAN that draws the class of clothes that you ask for.
name: fashion-gan
trainer: {kind: gan, conditional: true}
data:
  train: /usr/share/datasets/fashion-mnist/train-*
  validation: /usr/share/datasets/fashion-mnist/t10k-*
epochs: 3
