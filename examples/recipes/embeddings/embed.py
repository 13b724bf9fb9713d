"""Fine-tunes an embedding model with sentence-transformers. The callback is all that it knows of Paceline.

A made-up catalogue has trade names for its colours and materials, and the model learns what customers call them.
"""

import argparse
import itertools
import os
import random

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from paceline.job.huggingface import PacelineCallback

parser = argparse.ArgumentParser()
parser.add_argument("--model", default=os.environ.get("PACELINE_INPUT_MODEL", "sentence-transformers/all-MiniLM-L6-v2"))
parser.add_argument("--epochs", default=4, type=int)
parser.add_argument("--batch-size", default=16, type=int)
options = parser.parse_args()

COLOURS = {"red": "Tango", "green": "Dublin", "blue": "Monday", "black": "Piano", "white": "Sunday", "yellow": "Taxi"}
MATERIALS = {"wooden": "Lodge", "steel": "Harbour", "glass": "Winter", "leather": "Ranch", "plastic": "Picnic"}
ITEMS = ["chair", "table", "lamp", "shelf", "stool", "tray", "frame", "box"]
pairs = [
    {
        "query": f"a {colour} {material} {item}",
        "product": f"{item}, {MATERIALS[material]} series, {COLOURS[colour]} finish",
    }
    for colour, material, item in itertools.product(COLOURS, MATERIALS, ITEMS)
]
random.Random(0).shuffle(pairs)
held_out, training = pairs[:48], pairs[48:]
search = InformationRetrievalEvaluator(
    queries={str(number): each["query"] for number, each in enumerate(held_out)},
    corpus={str(number): each["product"] for number, each in enumerate(pairs)},
    relevant_docs={str(number): {str(number)} for number in range(len(held_out))},
    name="search",
    write_csv=False,
)

model = SentenceTransformer(options.model)
settings = SentenceTransformerTrainingArguments(
    "embeddings",
    num_train_epochs=options.epochs,
    per_device_train_batch_size=options.batch_size,
    learning_rate=1e-4,
    logging_steps=4,
    eval_strategy="epoch",
    eval_on_start=True,
    save_strategy="epoch",
    save_total_limit=1,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
trainer = SentenceTransformerTrainer(
    model,
    settings,
    train_dataset=Dataset.from_list(training),
    loss=MultipleNegativesRankingLoss(model),
    evaluator=search,
    callbacks=[PacelineCallback()],
)
trainer.train()
trainer.save_model()
