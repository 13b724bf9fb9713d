"""One epoch and one checkpoint by Hugging Face's Trainer with dynamic padding, or by TRL's SFTTrainer."""

import json
import resource
import sys
import time

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

options = json.loads(sys.argv[1])
torch.set_num_threads(options["threads"])
tokenizer = AutoTokenizer.from_pretrained(options["model"])
shared = {"output_dir": "out", "per_device_train_batch_size": options["batch_size"], "num_train_epochs": 1}
shared |= {"use_cpu": True, "bf16": False, "save_strategy": "epoch", "report_to": "none", "disable_tqdm": True}


class Clock(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.seconds = time.perf_counter() - self.began


if options["max_tokens"]:
    from trl import SFTConfig, SFTTrainer

    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(options["model"], dtype=torch.float32),
        SFTConfig(packing=True, max_length=options["max_tokens"], gradient_checkpointing=False, **shared),
        train_dataset=Dataset.from_json(options["rows"]),
        processing_class=tokenizer,
    )
elif options["lora"]:
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    rows = Dataset.from_json(options["rows"]).map(
        lambda row: {"prompt": row["messages"][:1], "completion": row["messages"][1:]}, remove_columns="messages"
    )
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(options["model"], dtype=torch.float32),
        SFTConfig(gradient_checkpointing=False, **shared),  # which TRL turns on, at a cost in speed
        train_dataset=rows,
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
else:
    rows = Dataset.from_csv(options["rows"]).class_encode_column("label")
    trainer = Trainer(
        AutoModelForSequenceClassification.from_pretrained(
            options["model"], num_labels=rows.features["label"].num_classes
        ),
        TrainingArguments(**shared),
        DataCollatorWithPadding(tokenizer),
        rows.map(lambda block: tokenizer(block["text"], truncation=True), batched=True),
    )
trainer.add_callback(clock := Clock())
trainer.train()
result = {"seconds": clock.seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}
result["tokens"] = sum(map(len, trainer.train_dataset["input_ids"]))
print("result", json.dumps(result | {"parameters": trainer.get_num_trainable_parameters()}))
