"""How good the smallest specs with a pretrained model are. It downloads its models, and can go on after a kill."""

import argparse
import csv
import json
import random
import runpy
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.quality.training import trained
from benchmarks.setting import fashion
from tests.harness.compose import ROOT

EXAMPLES = runpy.run_path(str(ROOT / "examples" / "pretrained" / "make_data.py"))
OFTEN = {"checkpoint": {"every_seconds": 45}}


def report(name, score, run):
    spec = run.model.spec
    settings = f"{spec.epochs:g} epochs at batch {spec.batch_size} and lr {spec.optimizer.lr:g}"
    print(f"{name}: {score}; {settings}; the best is epoch {run.model.manifest.epoch}")


def banking(arguments, folder):
    """BANKING77's train.csv and test.csv have the columns text and category."""
    trainer = {"kind": "supervised", "network": {"pretrained": "sentence-transformers/all-MiniLM-L6-v2"}}
    spec = {"trainer": trainer, "data": {"train": str(arguments.banking77 / "train.csv"), "target": "category"}}
    run = trained(spec | OFTEN, folder / "banking")
    with (arguments.banking77 / "test.csv").open(newline="", encoding="utf-8") as file:
        actual = [row["category"] for row in csv.DictReader(file)]
    accuracy = np.mean(run.model.predict(arguments.banking77 / "test.csv") == actual)
    report("BANKING77", f"test accuracy {accuracy:.4f}", run)


def images(arguments, folder):
    """The first 20 of each class of Fashion-MNIST's training set, and the first 300 of its test set."""
    pixels, labels = fashion("train")
    for label in range(10):
        (folder / "few" / str(label)).mkdir(parents=True, exist_ok=True)
        for row in np.flatnonzero(labels == label)[:20]:
            Image.fromarray(pixels[row]).save(folder / "few" / str(label) / f"{row}.png")
    pixels, labels = (each[:300] for each in fashion("t10k"))
    specs = {
        "frozen dinov2-small": {"network": {"pretrained": "facebook/dinov2-small", "frozen": True}},
        "cnn": {},
        "cnn, trained for as long": {},
    }
    for name, trainer in specs.items():
        longer = {"epochs": 42, "batch_size": 16} if name.endswith("long") else {}
        run = trained(
            {"trainer": {"kind": "supervised"} | trainer, "data": str(folder / "few")} | longer, folder / name
        )
        report(name, f"test accuracy {np.mean(run.model.predict(pixels).astype(int) == labels):.3f}", run)


def fixed_format(arguments, folder):
    """240 orders to learn from and 100 new ones, as chats if the model has a template."""
    pairs = list(EXAMPLES["orders"](340, random.Random(0)))
    rows = [{"prompt": f"{request}\nAnswer:", "completion": f" {answer}"} for request, answer in pairs]
    prompts = [row["prompt"] for row in rows[240:]]
    if "instruct" in arguments.model.lower():
        EXAMPLES["write_chats"](folder / "orders.jsonl", pairs[:240])
        prompts = [request for request, _ in pairs[240:]]
    else:
        (folder / "orders.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:240]))
    trainer = {"kind": "language_model", "network": {"pretrained": arguments.model, "lora": {"rank": 8}}}
    run = trained(
        {"trainer": trainer, "data": str(folder / "orders.jsonl")} | OFTEN, folder / Path(arguments.model).name
    )
    # An answer has about 15 tokens, so one that is exact after up to 64 was ended by the model.
    written = run.model.predict(prompts, max_new_tokens=64)
    exact = np.mean([text.strip() == answer for text, (_, answer) in zip(written, pairs[240:], strict=True)])
    checkpoint = folder / Path(arguments.model).name / "best"
    size = sum(each.stat().st_size for each in checkpoint.iterdir() if each.is_file())
    ratio = size / (checkpoint / "model.safetensors").stat().st_size
    report(
        arguments.model, f"{exact:.2f} exact; a checkpoint of {size / 1e6:.1f} MB, {ratio:.2f} times its adapter", run
    )


PARTS = {"banking": banking, "images": images, "format": fixed_format}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--banking77", type=Path, help="the folder with its train.csv and test.csv")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="for format")
    parser.add_argument("--folder", type=Path, help="keep the runs here")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (kept := given.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        PARTS[given.part](given, kept.resolve())
