# This encoder learns what two instruments agree on, from a table in which few rows have a label.
# Run make_data.py first.
name: instruments-mib
trainer: {kind: multiview, probe_labels: 1}
data:
  train: ./instruments.csv
  views: ["optical_*", "acoustic_*"]
epochs: 100
