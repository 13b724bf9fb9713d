# Run make_data.py first. For the same with no code, see examples/pretrained. The worker needs PACELINE_ALLOW_USER_CODE=true.
# To pass on a token or a cache folder, also set PACELINE_RANK_ENV='HF_*'.
name: tickets
code: ./tickets.py
trainer:
  kind: supervised
  network: {factory: "tickets:Classifier", args: {model: sentence-transformers/all-MiniLM-L6-v2}}
data:
  train: ./tickets.csv
  dataset: {factory: "tickets:Tickets", args: {model: sentence-transformers/all-MiniLM-L6-v2}}
epochs: 2
batch_size: 16
optimizer: {name: AdamW, lr: 1e-4}
