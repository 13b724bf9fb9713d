"""The three pretrained examples, shortened: killed in mid-epoch and undisturbed, then loaded by transformers alone."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from PIL import Image

from benchmarks.setting import embedded
from paceline_trainers import export, load
from paceline_trainers.engine import Batch
from tests.e2e.specs import kill_in_mid_epoch
from tests.harness.compose import ROOT
from tests.harness.results import result_of
from tests.harness.services import HOOKS

SHORT = {
    "text": {"epochs": 2},
    "images": {"epochs": 2},
    "chat": {"epochs": 0.05, "batch_size": 2, "data.validation_fraction": 0.01},
}


@torch.no_grad()
def compare(name, ours, folder, data):
    """The largest difference between our logits and the exported folder's, and for a chat whether the texts agree."""
    if name == "text":
        texts = ["you took my money two times", "where is my package"]
        given = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
        theirs = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**given).logits
        logits = ours.trainer.predict(Batch({key: torch.from_numpy(each) for key, each in ours.inputs(texts).items()}))
    elif name == "images":
        path = data / "shapes" / "square" / "0.png"
        given = transformers.AutoImageProcessor.from_pretrained(folder)(Image.open(path), return_tensors="pt")
        theirs = transformers.AutoModelForImageClassification.from_pretrained(folder)(**given).logits
        logits = ours.trainer.predict(Batch(inputs=ours.data.inputs.encoder()(torch.from_numpy(ours.inputs(path)))))
    else:
        messages = json.loads((data / "new-orders.jsonl").read_text().splitlines()[0])["messages"][:1]
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        theirs, logits = model(**given).logits, ours.trainer.model(**given).logits
        written = model.generate(**given, max_new_tokens=20)[0, given["input_ids"].shape[1] :]
        assert tokenizer.decode(written, skip_special_tokens=True) == ours.predict([messages], max_new_tokens=20)[0]
    return (theirs - logits).abs().max().item()


def main():
    failed = False
    with tempfile.TemporaryDirectory() as scratch, embedded(PYTHONPATH=HOOKS) as service:
        examples, client = shutil.copytree(ROOT / "examples" / "pretrained", Path(scratch, "examples")), service.client
        subprocess.run([sys.executable, examples / "make_data.py"], check=True)
        for name in sys.argv[1:] or SHORT:
            spec = client.dry_run(examples / f"{name}.yaml", overrides=SHORT[name] | {"checkpoint.every_steps": 2})
            killed, undisturbed = kill_in_mid_epoch(client, spec, scratch, step=3, seconds=900)
            same = result_of(client, killed["id"]) == result_of(client, undisturbed["id"])
            client.download(killed["id"], examples / name, base=False)
            export(ours := load(examples / name), examples / f"{name}-exported", "huggingface", dtype="fp32")
            difference = compare(name, ours, examples / f"{name}-exported", examples / "data")
            first = client.attempts(killed["id"])[-1]["first_step"]
            bits = "the same bits" if same else "DIFFERENT BITS"
            print(
                f"{name}: killed at step 3, it went on from {first}: {bits}; logits within {difference:.1e}", flush=True
            )
            failed |= not same or difference > 1e-4
    return failed


if __name__ == "__main__":
    sys.exit(main())
