# Run make_data.py first. With LoRA, a small chat model learns to answer each order in one fixed format.
name: orders
trainer:
  kind: language_model
  network: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 8}}
data: {train: ./data/orders.jsonl}
epochs: 1  # enough for so simple a format
