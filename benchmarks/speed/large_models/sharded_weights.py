"""Tokens a second with `shard_weights`, beside a plain FSDP2 loop. Both tune SmolLM2-135M in full, and take turns."""

import argparse
import math
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import torch
from huggingface_hub import snapshot_download
from torch.distributed.fsdp import fully_shard  # noqa: TID251
from transformers import AutoModelForCausalLM

from benchmarks.setting import spread
from paceline_trainers.engine.train_state import TrainState
from paceline_worker.runtime.forkserver import ALLOCATOR
from paceline_worker.workloads import training
from tests.trainers.pretrained.tiny import FILLERS, build, lines, spec_of, tune
from tests.trainers.ranks import first_rank

TARGET = 0.9


class Measured(Exception):
    pass


def ours(group, model, folder, options):
    """The job's own loop, which ends before it validates or saves."""
    training._give_back_large_blocks()  # as a worker has a sharded rank do
    ends, step = [], TrainState.step

    def timed(state):
        step(state)
        ends.append((time.perf_counter(), state.run.tokens_seen))
        if len(ends) > options.steps:
            raise Measured

    data = {"max_tokens": options.tokens, "validation_fraction": 0}
    sizes = {"batch_size": options.batch_size, "chunk_size": 1, "precision": "fp32", "clip_norm": 1}
    spec = spec_of("language_model", model, folder / "rows.jsonl", {"lora": False}, data, shard_weights=True, **sizes)
    with mock.patch.object(TrainState, "step", timed), suppress(Measured):
        tune(spec, folder, group)
    return (ends[-1][1] - ends[0][1]) / (ends[-1][0] - ends[0][0])


def plain(group, model, _, options):
    """As in torch's tutorial, with gradient accumulation, clipping and fused AdamW."""
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    for module in (*network.model.layers, network):
        fully_shard(module)
    optimizer, ends = torch.optim.AdamW(network.parameters(), lr=1e-5, fused=True), []
    rounds = math.ceil(options.batch_size / group.size)
    for _ in range(options.steps + 1):
        for _ in range(rounds):
            ids = torch.randint(network.config.vocab_size, (1, options.tokens))
            (network(input_ids=ids, labels=ids, use_cache=False).loss / rounds).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return options.steps * rounds * group.size * options.tokens / (ends[-1] - ends[0])


def main():
    if os.environ.get("GLIBC_TUNABLES") != ALLOCATOR:  # a worker's, for both loops
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": ALLOCATOR})
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"ranks": 2, "batch-size": 4, "tokens": 256, "steps": 2, "turns": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--tiny", action="store_true", help="a model that only shows that this runs")
    options, speeds = parser.parse_args(), {ours: [], plain: []}
    with tempfile.TemporaryDirectory() as name:
        folder, chance = Path(name), random.Random(0)
        texts = (" ".join(chance.choices(FILLERS, k=options.tokens * 3)) for _ in range(20 * options.batch_size))
        lines(folder / "rows.jsonl", ({"text": each} for each in texts))
        if options.tiny:
            model = build("llama", folder / "llama")
        else:
            files = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "ignore_patterns": "*/*"}
            model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **files)
        for _ in range(options.turns):
            for loop, found in speeds.items():
                found.append(first_rank(options.ranks, loop, model, folder, options, forked=True))
                print(f"{loop.__name__}: {found[-1]:,.1f} tokens/s", flush=True)
    ratios = [one / other for one, other in zip(*speeds.values(), strict=True)]
    medians = " and ".join(f"{statistics.median(each):,.0f}" for each in speeds.values())
    print(f"{medians} tokens/s. Their ratio: {spread(ratios)}, against a target of {TARGET}")


if __name__ == "__main__":
    main()
