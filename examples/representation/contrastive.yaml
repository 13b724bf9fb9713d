# A SimCLR encoder for scikit-learn's digits. The labels are used only to score it.
name: digits-simclr
trainer: {kind: contrastive}
data:
  train: builtin:digits
