# A small ResNet with augmentation. The learning rate has two cosine cycles, of 3 epochs and then 15.
# The test set is scored once, at the end.
name: fashion-resnet
trainer:
  kind: supervised
  network: {name: resnet, channels: [16, 32, 64, 128], blocks: 1}
data:
  train: /usr/share/datasets/fashion-mnist/train-*
  test: /usr/share/datasets/fashion-mnist/t10k-*
  validation_fraction: 0.05
  augment: {flip: true, shift: 1}
epochs: 18
batch_size: 64
optimizer: {name: AdamW, lr: 0.002, args: {weight_decay: 0.1}}
schedule: {kind: cosine, warmup_epochs: 0.3, cycles: 2, cycle_multiplier: 5, floor: 0}
ema_decay: 0.999
best: val/accuracy
