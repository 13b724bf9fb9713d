"""Full tuning of a 1B Llama in bf16 on one GPU: tokens a second and peak memory, beside a plain torch loop.

The weights, the tokenizer and the text are made up, so nothing is downloaded. Paceline's side is what a worker's rank
runs, with no service around it. The plain loop joins the documents into rows, and lets them attend to each other.
"""

import argparse
import gc
import itertools
import json
import re
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from paceline.formats.files.local import LocalSpec, local_files
from paceline_trainers.data.cache import Location
from paceline_trainers.engine import Group, Reporter
from paceline_trainers.jobs import train_job
from paceline_trainers.pretrained.reading import quietly

LLAMA_1B = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TINY = dict(zip(LLAMA_1B, (40_000, 32, 64, 2, 4, 2), strict=True))
WARM_UP = 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peak", type=float, default=989, help="dense bf16 TFLOP/s; by default an H100 SXM's")
parser.add_argument("--steps", type=int, default=8, help="that are timed")
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--max-tokens", type=int, default=2048)
parser.add_argument("--chunk-size", type=int, help="by default Paceline's own choice, for both sides")
parser.add_argument("--profile", action="store_true", help="also list the longest kernels of one further step")
parser.add_argument("--tiny", action="store_true", help="a tiny model, to try this on a CPU")
arguments = parser.parse_args()
ON_GPU, STEPS = torch.cuda.is_available(), WARM_UP + arguments.steps + 1 + arguments.profile
if not (ON_GPU or arguments.tiny):
    parser.error("there is no GPU here; give --tiny")
group = Group(torch.device("cuda", 0) if ON_GPU else torch.device("cpu"))
ends = {"bos_token_id": None, "eos_token_id": 0, "max_position_embeddings": 131_072, "tie_word_embeddings": True}
config = transformers.LlamaConfig(**(TINY if arguments.tiny else LLAMA_1B), **ends)


class Enough(Exception):
    """Ends a side before it saves a checkpoint."""


class Clock(Reporter):
    """Marks each step in the GPU's own queue, so that the host never waits for it."""

    def __init__(self):
        gc.collect()
        if ON_GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            if (left := torch.cuda.memory_allocated()) > 5e8:
                print(f"The next peak includes {left / 1e9:.1f} GB that the side before has left.", flush=True)
        self.marks, self.story, self.decisions, self.profile = [], "", {}, torch.profiler.profile()

    def event(self, kind, message, step=None):
        self.story += message

    def decided(self, decided):
        self.decisions |= {path: each.value for path, each in decided.items()}

    def stop_requested(self):
        """Called once a step, before the optimizer's."""
        self.marks.append(mark := torch.cuda.Event(enable_timing=True) if ON_GPU else time.perf_counter())
        if ON_GPU:
            mark.record()
        if len(self.marks) >= STEPS - arguments.profile and ON_GPU:
            torch.cuda.synchronize()
        if len(self.marks) == STEPS:
            raise Enough
        if len(self.marks) == STEPS - 1 and arguments.profile:
            self.profile.start()
        return False

    def report(self, name, tokens, context):
        """`tokens` are a step's, and each attends to `context` others on average. Returns the tokens a second."""
        pairs = itertools.pairwise(self.marks[WARM_UP:][: arguments.steps + 1])
        seconds = [one.elapsed_time(other) / 1000 if ON_GPU else other - one for one, other in pairs]
        speed = tokens / statistics.median(seconds)
        flops = 6 * parameters + 12 * config.num_hidden_layers * config.hidden_size * context
        peak = f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB at most" if ON_GPU else "on the CPU"
        print(
            f"{name}: {speed:,.0f} tokens/s, {speed * flops / arguments.peak / 1e12:.1%} of peak FLOPs, {peak}; "
            f"steps of {min(seconds):.3f} to {max(seconds):.3f} s [{time.monotonic() - began:.0f} s so far]",
            flush=True,
        )
        if arguments.profile:
            self.profile.stop()
            order = "self_device_time_total" if ON_GPU else "self_cpu_time_total"
            kernels = [each for each in self.profile.key_averages() if each.key.startswith("aten::")]
            for each in sorted(kernels, key=lambda each: -getattr(each, order))[:12]:
                print(f"  {getattr(each, order) / 1000:7.1f} ms in {each.count:5} of {each.key}", flush=True)
        return speed


def new_model(dtype):
    with group.device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def write_inputs(folder):
    """Returns the model's parameters, and the documents. Their median length is a quarter of a row."""
    words, chance = ["</s>", *(f"w{at}" for at in range(1, config.vocab_size))], np.random.default_rng(0)
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "</s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.TokenizersBackend(tokenizer_object=core, eos_token="</s>").save_pretrained(folder / "model")
    (model := new_model(torch.bfloat16)).save_pretrained(folder / "model")
    size, documents = arguments.max_tokens, []
    while sum(map(len, documents)) < (STEPS + 1) * arguments.batch_size * size:
        length = int(np.clip(chance.lognormal(np.log(size / 4), 0.8), 2, size - 1))
        documents.append([*chance.integers(1, len(words), length).tolist(), 0])
    rows = (json.dumps({"text": " ".join(words[at] for at in each[:-1])}) + "\n" for each in documents)
    (folder / "texts.jsonl").write_text("".join(rows))
    return model.num_parameters(), documents


def ours(name, deterministic):
    local = LocalSpec(
        {
            "trainer": {"kind": "language_model", "network": {"pretrained": folder / "model"}},
            "data": {"train": folder / "texts.jsonl", "max_tokens": arguments.max_tokens, "validation_fraction": 0},
            "batch_size": arguments.batch_size,
            "precision": "bf16",
            "deterministic": deterministic,
        }
        | ({"chunk_size": arguments.chunk_size} if arguments.chunk_size else {})
    )
    locations = {role: Location(role, folder / role, local_files(paths)) for role, paths in local.paths.items()}
    clock, lengths = Clock(), np.array([len(each) for each in documents])
    with suppress(Enough):
        train_job(local.validated(), locations, folder / "out", group=group, reporter=clock)
    arguments.chunk_size = arguments.chunk_size or clock.decisions["chunk_size"]
    rows = int(re.search(r"packed into ([\d,]+)", clock.story)[1].replace(",", ""))
    tokens = (lengths - 1).sum() / rows * arguments.batch_size
    return clock.report(name, tokens, (lengths**2).sum() / lengths.sum() / 2)


def plain(name):
    torch.use_deterministic_algorithms(False)  # torch's defaults, which Paceline's side has changed
    torch.backends.cuda.enable_cudnn_sdp(True)
    clock, model, shape = Clock(), new_model(torch.float32), (STEPS, arguments.batch_size, arguments.max_tokens)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    batches = torch.tensor([*itertools.chain(*documents)][: np.prod(shape)], device=group.device).view(shape)
    with suppress(Enough):
        for batch in batches:
            for chunk in batch.split(arguments.chunk_size):
                with torch.autocast(group.device.type, torch.bfloat16):
                    loss = model(input_ids=chunk, labels=chunk, use_cache=False).loss
                (loss * len(chunk) / len(batch)).backward()
            clock.stop_requested()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return clock.report(name, batches[0].numel(), arguments.max_tokens / 2)


began = time.monotonic()
with tempfile.TemporaryDirectory() as scratch, quietly():
    parameters, documents = write_inputs(folder := Path(scratch))
    device = torch.cuda.get_device_name() if ON_GPU else "CPU"
    print(f"{device}, torch {torch.__version__}: {parameters:,} parameters, {len(documents):,} documents", flush=True)
    default = ours("Paceline", deterministic=True)
    theirs = plain("plain loop")
    shape = f"{arguments.batch_size} rows of {arguments.max_tokens:,} tokens, in chunks of {arguments.chunk_size}"
    print(f"Paceline has {default / theirs:.2f} of the plain loop's speed, against a target of 1; {shape}", flush=True)
    free = ours("Paceline, deterministic: false", deterministic=False)
    print(f"`deterministic` costs {1 - default / free:.1%} of the speed", flush=True)
