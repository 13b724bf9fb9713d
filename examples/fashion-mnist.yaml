# This reads Fashion-MNIST from Debian's package dataset-fashion-mnist. The client uploads the files only once.
name: fashion
trainer:
  kind: supervised
  network: {name: cnn}
data:
  train: /usr/share/datasets/fashion-mnist/train-*
  validation: /usr/share/datasets/fashion-mnist/t10k-*
epochs: 3
resources: {devices: 2}
