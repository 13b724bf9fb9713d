"""A script for Hugging Face's Trainer. The callback is all that it knows of Paceline.

A small BERT learns whether two tokens both occur in a row. To fine-tune, use `from_pretrained` and your own data.
"""

import argparse

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

from paceline.job.huggingface import PacelineCallback

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=400)
steps = parser.parse_args().steps

set_seed(0)
rows = [{"input_ids": row, "labels": int(5 in row and 7 in row)} for row in torch.randint(1, 12, (2200, 12)).tolist()]
sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
settings = TrainingArguments(
    "bert",
    max_steps=steps,
    learning_rate=3e-3,
    per_device_train_batch_size=32,
    logging_steps=20,
    eval_strategy="steps",
    eval_steps=100,
    save_steps=50,
    save_total_limit=2,
    report_to="none",
)
trainer = Trainer(
    BertForSequenceClassification(BertConfig(vocab_size=12, **sizes)),
    settings,
    train_dataset=rows[:2000],
    eval_dataset=rows[2000:],
    compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()},
    callbacks=[PacelineCallback()],
)
trainer.train()
trainer.save_model()
