# Run make_data.py first. Each job waits for the one before it, and reads that one's model where it is stored.
jobs:
  sft:
    trainer:
      kind: language_model
      network: {pretrained: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 8}}
    data: {train: ./data/answers.jsonl}
    epochs: 1
    batch_size: 4
  dpo:
    command: torchrun dpo.py
    code: .
    packages: [trl>=1.21, peft]
    inputs:
      model: {job: sft, format: huggingface}
      pairs: ./data/pairs.jsonl
  evaluate:
    predict: {job: dpo, checkpoint: latest, data: ./data/test.jsonl, max_new_tokens: 16}
