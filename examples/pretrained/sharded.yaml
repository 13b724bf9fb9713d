# Run make_data.py first. Every weight of a chat model trains, and each of two devices holds half of them.
# For a larger model, change `pretrained`, and `paceline check` says how many devices it takes.
name: orders-sharded
trainer:
  kind: language_model
  network: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, gradient_checkpointing: true}
data: {train: ./data/orders.jsonl, max_tokens: 128}
shard_weights: true
resources: {devices: 2}
epochs: 1
