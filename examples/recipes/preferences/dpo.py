"""Direct preference optimization (DPO) with TRL. The callback is all that it knows of Paceline."""

import argparse
import json
import os
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

from paceline.job.huggingface import PacelineCallback

parser = argparse.ArgumentParser()
parser.add_argument("--model", default=os.environ.get("PACELINE_INPUT_MODEL"))
parser.add_argument("--pairs", default=os.environ.get("PACELINE_INPUT_PAIRS"), type=Path, help="a folder of .jsonl")
parser.add_argument("--epochs", default=1, type=float)
options = parser.parse_args()

lines = [line for path in sorted(options.pairs.glob("*.jsonl")) for line in path.read_bytes().splitlines()]
on_gpu = torch.cuda.is_available()
settings = DPOConfig(
    "dpo",
    num_train_epochs=options.epochs,
    per_device_train_batch_size=4,
    learning_rate=2e-4,
    logging_steps=1,
    model_init_kwargs={"dtype": torch.float32},
    use_cpu=not on_gpu,
    bf16=on_gpu,
    activation_checkpointing=False,
    report_to="none",
)
trainer = DPOTrainer(
    options.model,
    args=settings,
    train_dataset=Dataset.from_list([json.loads(line) for line in lines if line.strip()]),
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[PacelineCallback()],
)
trainer.train()

if trainer.is_world_process_zero():  # the next job needs a whole model, and `save_model` would write only the adapter
    trainer.model.merge_and_unload().save_pretrained(settings.output_dir)
    trainer.processing_class.save_pretrained(settings.output_dir)
