# Run make_data.py first. The model stays frozen, and only a new head is trained on what it sees.
name: shapes
trainer:
  kind: supervised
  network: {pretrained: facebook/dinov2-small, frozen: true}
data: {train: ./data/shapes}
