# This trains on 12,000 random instances of 20 customers. It takes about a minute and a half on a CPU.
name: pomo-20
trainer: {kind: routing, method: pomo}
epochs: 3
