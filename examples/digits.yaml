# A small convolutional network on scikit-learn's 8 x 8 digits. It trains in seconds.
name: digits
trainer:
  kind: supervised
data:
  train: builtin:digits
epochs: 10
batch_size: 64
