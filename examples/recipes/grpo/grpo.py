"""Group relative policy optimization (GRPO) with TRL. The callback is all that it knows of Paceline.

A chat model learns to answer a sum with the number alone. No answer is shown to it; its own tries are rewarded.
"""

import argparse
import itertools
import os
import re

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from paceline.job.huggingface import PacelineCallback

parser = argparse.ArgumentParser()
parser.add_argument("--model", default=os.environ.get("PACELINE_INPUT_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"))
parser.add_argument("--steps", default=20, type=int)
parser.add_argument("--iterations", default=1, type=int, help="the steps that train on each batch of tries")
options = parser.parse_args()

SYSTEM = {"role": "system", "content": "Be brief."}
sums = [
    {"prompt": [SYSTEM, {"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
    for a, b in itertools.product(range(1, 6), repeat=2)
]


def correct(completions, answer, **_):
    """Whether the last number is the sum."""
    numbers = (re.findall(r"\d+", each[0]["content"]) for each in completions)
    return [float(found[-1:] == [expected]) for found, expected in zip(numbers, answer, strict=True)]


def brief(completions, **_):
    return [1 / max(1, len(each[0]["content"])) ** 0.5 for each in completions]


on_gpu = torch.cuda.is_available()
settings = GRPOConfig(
    "grpo",
    max_steps=options.steps,
    num_iterations=options.iterations,
    per_device_train_batch_size=8,
    num_generations=8,
    max_completion_length=12,
    learning_rate=1e-3,
    logging_steps=1,
    model_init_kwargs={"dtype": torch.float32},
    use_cpu=not on_gpu,
    bf16=on_gpu,
    activation_checkpointing=False,
    report_to="none",
)
trainer = GRPOTrainer(
    options.model,
    reward_funcs=[correct, brief],
    args=settings,
    train_dataset=Dataset.from_list(sums),
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[PacelineCallback()],
)
trainer.train()

if trainer.is_world_process_zero():  # the next job needs a whole model, and `save_model` would write only the adapter
    trainer.model.merge_and_unload().save_pretrained(settings.output_dir)
    trainer.processing_class.save_pretrained(settings.output_dir)
