# Run make_data.py first. The client zips the folder and uploads it.
name: shapes
trainer: {kind: supervised}
data:
  train: ./shapes
  image_size: 24
  augment: {crop: 0.8, shift: 2, flip: true, color: 0.2}
epochs: 8
batch_size: 32
