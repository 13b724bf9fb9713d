"""Speed and peak memory on BANKING77, beside Hugging Face's Trainer and TRL. Run nothing else meanwhile."""

import argparse
import csv
import json
import random
import runpy
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.setting import embedded, spread
from benchmarks.speed.race.track import Track
from tests.harness.compose import ROOT

RACES = {
    "text": ("supervised", "sentence-transformers/all-MiniLM-L6-v2", 32, 640, 1.3),
    "lora": ("language_model", "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 48, 1.2),
    "packed": ("language_model", "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 29, 1.2),
}
"""The kind, the model, the batch size, the rows, and the target. For LoRA, each question's answer is its intent."""
MAX_TOKENS, MOST_QUESTIONS = 1024, 20
"""For packing. A document is up to so many questions, which fit a row, so TRL too cuts none away."""

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("race", choices=RACES)
parser.add_argument("banking77", type=Path, help="the folder with its train.csv")
parser.add_argument("--turns", type=int, default=2)
parser.add_argument("--batch-size", type=int)
parser.add_argument("--rows", type=int)
arguments = parser.parse_args()
kind, name, batch_size, count, target = RACES[arguments.race]
batch_size, count, lora = arguments.batch_size or batch_size, arguments.rows or count, arguments.race == "lora"
packing = {"max_tokens": MAX_TOKENS} if arguments.race == "packed" else {}
model = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")
with (arguments.banking77 / "train.csv").open(newline="", encoding="utf-8") as file:
    everything = list(csv.reader(file))[1:]

speeds, memories = [], []
with tempfile.TemporaryDirectory() as folder, embedded("--accelerator", "cpu") as service:
    track = Track(service, Path(folder), 0, noise=False)
    path = Path(folder, "rows.csv" if kind == "supervised" else "rows.jsonl")
    for turn in range(arguments.turns):
        rows = (chance := random.Random(turn)).sample(everything, count)
        if packing:
            documents = (chance.sample(everything, chance.randint(1, MOST_QUESTIONS)) for _ in rows)
            path.write_text("".join(json.dumps({"text": "\n".join(q for q, _ in each)}) + "\n" for each in documents))
        elif lora:
            runpy.run_path(str(ROOT / "examples" / "pretrained" / "make_data.py"))["write_chats"](path, rows)
        else:
            with path.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("text", "label"), *rows])
        trainer = {"kind": kind, "network": {"pretrained": model, "lora": lora}}
        data = {"train": path, "validation_fraction": 0} | packing
        job = track.ours({"trainer": trainer, "data": data, "epochs": 1, "batch_size": batch_size, "precision": "fp32"})
        options = {"lora": lora, "max_tokens": packing.get("max_tokens")}
        theirs = track.theirs("with_hugging_face", model=model, rows=str(path), batch_size=batch_size, **options)
        work, unit = (theirs["tokens"], "tokens") if packing else (count, "rows")
        assert job["parameters"] == theirs["parameters"]
        seconds, peak = job["progress"]["seconds"], job["progress"]["peak_memory_bytes"]["host"]
        seconds = seconds["compute"] + seconds["data"]
        speeds.append(theirs["seconds"] / seconds)
        memories.append(peak / theirs["peak"])
        print(
            f"{work / seconds:.2f} {unit}/s in chunks of {job['spec']['chunk_size']}, and {peak / 1e6:,.0f} MB; "
            f"the other {work / theirs['seconds']:.2f} {unit}/s, and {theirs['peak'] / 1e6:,.0f} MB",
            flush=True,
        )
print(f"speed: {spread(speeds)}, against a target of {target}; peak memory: {spread(memories)}, against 1")
