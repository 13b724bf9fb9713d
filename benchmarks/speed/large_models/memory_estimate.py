"""The estimate of a device's memory beside the measured peak. It needs no download: the weights are random.

On a CPU the peak is a rank's resident memory, through loading, two steps and a checkpoint. On a GPU it is the most that
torch has allocated in three steps, with all that the driver holds beside torch's pool.

    python -m benchmarks.speed.large_models.memory_estimate [cpu|cuda] [WORDS OF A CASE]
"""

import json
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that asking for a GPU does not spoil a fork

import torch
import transformers

import paceline_trainers.pretrained.classifier
import paceline_trainers.pretrained.language_model  # noqa: F401  (once, before the ranks are forked)
from benchmarks.setting import memory
from paceline.formats.architecture import Architecture
from paceline.formats.files.local import LocalSpec
from paceline.spec.training.estimate import estimate
from paceline_trainers.engine.train_state import TrainState
from tests.trainers.pretrained import tiny
from tests.trainers.pretrained.configs import CONFIGS
from tests.trainers.ranks import first_rank, on_ranks

TOLERANCE = 0.25
LORA, RECOMPUTING = {"lora": True}, {"gradient_checkpointing": True}
SHARDED = {"shard_weights": True, "resources": {"devices": 2}}
CASES = {  # the model, its options, the tokens of a row, the batch, the chunk, and the rest of the spec
    "cpu": [
        ("SmolLM2-135M", {}, 512, 2, 2, {}),
        ("SmolLM2-135M", RECOMPUTING, 256, 4, 1, {}),
        ("SmolLM2-135M", {}, 256, 2, 1, SHARDED),
        ("SmolLM2-360M", LORA, 512, 1, 1, {}),
        ("Qwen2.5-0.5B", LORA | RECOMPUTING, 256, 1, 1, {"precision": "bf16"}),
    ],
    "cuda": [
        ("Llama-3.2-1B", {}, 2048, 16, 4, {}),
        ("Llama-3.2-1B", LORA, 2048, 4, 4, {}),
        ("Llama-3.2-3B", LORA | RECOMPUTING, 2048, 4, 4, {}),
        ("Qwen2.5-0.5B", RECOMPUTING, 2048, 4, 4, {}),
        ("Qwen2.5-0.5B", LORA, 1024, 2, 2, {"precision": "fp32"}),
        ("GPT-2", {}, 1024, 8, 8, {}),
        ("BERT-base", {}, 512, 32, 16, {}),
    ],
}


class EnoughError(Exception):
    pass


def build(group, name, folder):
    config = transformers.AutoConfig.for_model(**CONFIGS[name])
    auto = transformers.AutoModel if config.model_type == "bert" else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = auto.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device=group.device).tie_weights()
    for weight in model.parameters():
        weight.data.normal_(std=0.02)
    model.save_pretrained(folder)
    tiny.byte_tokenizer(adds_start=False).save_pretrained(folder)


def spec_of(folder, name, network, tokens, batch, chunk, more, steps):
    """Every row has `tokens` tokens."""
    words = (" ".join(random.Random(row).choices(tiny.FILLERS, k=2 * tokens)) for row in range(steps * batch))
    if name.startswith("BERT"):
        kind, rows = "supervised", [{"text": text, "label": "ab"[at % 2]} for at, text in enumerate(words)]
    else:
        kind, rows = "language_model", [{"prompt": "the", "completion": f" {text}"} for text in words]
    data = {"max_tokens": tokens, "validation_fraction": 0}
    train = tiny.lines(folder / "rows.jsonl", rows)
    return tiny.spec_of(kind, folder / name, train, network, data, batch_size=batch, chunk_size=chunk, **more)


def peak(group, spec, folder):
    """In bytes; and on a GPU also with torch's whole pool, which it gives up when memory is short."""
    if group.device.type == "cpu":
        torch.set_num_threads(1 if group.size > 1 else 2)
        tiny.tune(spec, folder, group)
        return memory("self", "VmHWM") * 1e6, None
    step = TrainState.step

    def step_thrice(state, *arguments):
        step(state, *arguments)
        if state.run.step == 3:  # a checkpoint takes long, and none of the GPU's memory
            raise EnoughError

    with mock.patch.object(TrainState, "step", step_thrice), suppress(EnoughError):
        tiny.tune(spec, folder, group)
    free, whole = torch.cuda.mem_get_info()
    beside = whole - free - torch.cuda.memory_reserved()
    return torch.cuda.max_memory_allocated() + beside, torch.cuda.max_memory_reserved() + beside


def main(device="cpu", *words):
    transformers.logging.disable_progress_bar()
    misses, where = 0, {"device": device, "forked": not torch.cuda.is_initialized()}
    with tempfile.TemporaryDirectory() as models:
        folder = Path(models)
        for name, network, tokens, batch, chunk, more in CASES[device]:
            title = f"{name} {json.dumps(network | more)}, {batch} rows of {tokens} in chunks of {chunk}"
            if not all(each in title for each in words):
                continue
            began = time.monotonic()
            if not (folder / name).exists():
                first_rank(1, build, name, folder / name, **where)
            spec = spec_of(folder, name, network, tokens, batch, chunk, more, steps=2 if device == "cpu" else 4)
            job = LocalSpec(spec).validated()
            model = Architecture.of(json.loads((folder / name / "config.json").read_text()))
            expected = estimate(job.memory_use(), model, device)
            with tempfile.TemporaryDirectory() as scratch:
                peaks = on_ranks(job.resources.devices, peak, spec, Path(scratch), **where)
            if failures := [each for each in peaks if isinstance(each, dict)]:
                print(f"{title}: {failures[0]}", flush=True)
                misses += 1
                continue
            measured, pooled = max(peaks)
            misses += abs(expected.total / measured - 1) > TOLERANCE
            parts = ", ".join(f"{part} {size / 1e9:.2f}" for part, size in expected._asdict().items())
            print(
                f"{title}\n  estimated {expected.total / 1e9:.2f} GB ({parts})\n  measured {measured / 1e9:.2f} GB"
                + (f", or {pooled / 1e9:.2f} with the pool" if pooled else "")
                + f"; the estimate is {expected.total / measured:.2f} of it; {time.monotonic() - began:.0f} s",
                flush=True,
            )
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
