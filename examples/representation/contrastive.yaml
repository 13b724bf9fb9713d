# An encoder for scikit-learn's digits. The labels only score it.
name: digits-simclr
trainer: {kind: contrastive}
data:
  train: builtin:digits
