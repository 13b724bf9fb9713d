// Specs to start from. Each runs on a fresh service with no upload, but for the two that need your own texts.

export const CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";
export const ENCODER = "sentence-transformers/all-MiniLM-L6-v2";

export const EXAMPLES = {
  "Classify digits": `name: digits
trainer:
  kind: supervised       # picks a small CNN for images
data:
  train: builtin:digits  # or the name of a dataset of yours
epochs: 30
batch_size: 64
`,
  "Regression on a table": `name: diabetes
trainer:
  kind: supervised
  network: {name: mlp, hidden: [64], dropout: 0.1}
data:
  train: builtin:diabetes
  validation_fraction: 0.2
epochs: 100
batch_size: 32
optimizer: {name: AdamW, lr: auto}  # found by a short survey
early_stopping: {patience: 20}
`,
  "Sweep the learning rate": `name: wine-sweep
trainer: {kind: supervised}
data: {train: builtin:wine}
epochs: 9
sweep:
  parameters:
    optimizer.lr: {min: 1e-5, max: 1e-1, log: true}
    batch_size: [16, 32, 64]
  trials: 9
  halving: {min_epochs: 1, factor: 3}  # only the best trials go on
`,
  "Fine-tune a language model on your chats": `name: chat
trainer:
  kind: language_model
  network:
    pretrained: ${CHAT_MODEL}
    lora: {rank: 8}  # without this, every weight is trained
data:
  train: my-chats    # a dataset of yours, whose rows have messages,
                     # or a prompt and a completion
`,
  "Fine-tune a classifier on your texts": `name: texts
trainer:
  kind: supervised
  network:
    pretrained: ${ENCODER}
data:
  train: my-texts  # a table of yours
  text: text       # its column of texts
  target: label    # and of their classes
`,
  "Fine-tune a model of images": `name: digits-dino
trainer:
  kind: supervised
  network:
    pretrained: facebook/dinov2-small
    frozen: true         # only a new head is trained
data:
  train: builtin:digits  # or a zip of yours, with a folder a class
`,
  "Draw digits with a VAE": `name: digits-vae
trainer:
  kind: vae
data:
  train: builtin:digits
epochs: 30
`,
  "Draw digits with a GAN": `name: digits-gan
trainer:
  kind: gan
  conditional: true  # a row of samples for each digit
data:
  train: builtin:digits
epochs: 50
`,
  "Learn an encoder without labels": `name: digits-simclr
trainer:
  kind: contrastive
  method: simclr
data:
  train: builtin:digits  # its labels only score the encoder
`,
  "Balance a pole by reinforcement learning": `name: cartpole
trainer:
  kind: off_policy
  environment: CartPole-v1
`,
  "Plan delivery routes": `name: routes
trainer:
  kind: routing
  method: pomo
`,
};
