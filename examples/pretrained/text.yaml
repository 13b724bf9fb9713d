# Run make_data.py first. It fine-tunes all of a small encoder.
name: tickets
trainer:
  kind: supervised
  network: {pretrained: sentence-transformers/all-MiniLM-L6-v2}
data: {train: ./data/tickets.csv, text: message, target: team}
