# Run make_data.py first. For data that stays where it is, register it and name that dataset here.
name: streamed-shapes
trainer: {kind: supervised}
data:
  train: ./shards/shapes-{000..011}.tar
  stream: true   # a large dataset streams without being told to
  image_size: 24
epochs: 2
batch_size: 32
