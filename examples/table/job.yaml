# Run make_data.py first.
name: rentals
trainer: {kind: supervised}
data:
  train: ./rentals.csv
  target: rentals
