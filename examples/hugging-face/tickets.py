"""Fine-tunes a pretrained encoder: a Dataset that tokenises, and a network that adds a head."""

import csv

from torch import nn
from transformers import AutoModel, AutoTokenizer


class Tickets:
    """Paceline passes the dataset as a folder. Each row is (token ids, label)."""

    def __init__(self, folder, model, length=24):
        with next(folder.glob("*.csv")).open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file))
        tokenizer = AutoTokenizer.from_pretrained(model)
        texts = [row["text"] for row in rows]
        self.ids = tokenizer(
            texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        ).input_ids
        self.targets = [row.get("team", "") for row in rows]

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, row):
        return self.ids[row], self.targets[row]


class Classifier(nn.Module):
    def __init__(self, shape, outputs, model):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(model)
        self.head = nn.Linear(self.encoder.config.hidden_size, outputs)

    def forward(self, ids):
        mask = ids != self.encoder.config.pad_token_id
        states = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state  # (rows, tokens, width)
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
