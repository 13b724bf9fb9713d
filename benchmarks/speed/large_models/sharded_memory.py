"""Each rank's peak memory with `shard_weights`, through a start, checkpoints, a resume and an export.

A peak is the kernel's VmHWM: all that was ever resident in the process at once, with Python, torch's libraries and any
mapped files. `smollm2` needs 10 GB of memory. `billion` needs 20 GB, and 30 GB of disk.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from benchmarks.setting import embedded, memory
from paceline_trainers.engine.checkpoints import stored_weights
from paceline_trainers.engine.deferred import Deferred, read_rows
from paceline_trainers.engine.tensor_files import read_tensors, write_tensors
from tests.harness.compose import program
from tests.harness.services import ranks_of
from tests.trainers.pretrained.tiny import TEMPLATE, byte_tokenizer, chat, lines, sentences

TARGET = 0.45
SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}


def follow(service, job_id):
    """The job once it has ended, and the peak of each of its ranks, in MB."""
    peaks, began = {}, time.monotonic()
    while (job := service.client.job(job_id))["state"] in ("queued", "running", "stopping"):
        for rank in ranks_of(service.process):
            with suppress(OSError, StopIteration):
                peaks[rank.pid] = memory(rank.pid, "VmHWM")
        time.sleep(0.1)
    shown = ", ".join(f"{each:,.0f}" for each in peaks.values())
    print(f"  {job['state']} at step {job['progress']['step']} after {time.monotonic() - began:.0f} s: {shown} MB")
    return job, list(peaks.values())


def job_for(model, folder, **more):
    """An epoch is one step, of four short chats, and ends with a checkpoint."""
    rows = lines(folder / "rows.jsonl", ({"messages": chat(text, colour)} for text, colour in sentences(4)))
    return {
        "trainer": {"kind": "language_model", "network": {"pretrained": Path(model)}},
        "data": {"train": rows, "validation_fraction": 0, "max_tokens": 64},
        "batch_size": 4,
        "chunk_size": 1,
        "precision": "fp32",
        "schedule": "constant",
        "checkpoint": {"every_epochs": 1, "keep_last": 1},
    } | more


def start_and_resume(service, spec, devices, then):
    print(f"on {devices}, and then resumed on {then}:", flush=True)
    job_id = service.client.submit(spec | {"resources": {"devices": devices, "max_threads": 1}})["id"]
    job, first = follow(service, job_id)
    assert job["state"] == "succeeded", job["error"]
    service.client.resume(job_id, epochs=spec["epochs"] + 1, devices=then)
    job, second = follow(service, job_id)
    assert job["state"] == "succeeded", job["error"]
    return job, first + second


def smollm2(service, folder, arguments):
    wanted = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "ignore_patterns": "*/*"}
    model = arguments.model or snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **wanted)
    spec = job_for(model, folder, epochs=2)
    plain, whole = start_and_resume(service, spec, 1, 1)
    sharded, sliced = start_and_resume(service, spec | {"shard_weights": True}, 4, 4)
    assert sharded["metrics"] == plain["metrics"]
    print(f"the largest peak is {max(sliced) / max(whole):.3f} of an unsharded rank's, against a target of {TARGET}")
    return max(sliced) <= TARGET * max(whole)


def random_llama(folder, layers):
    tokenizer = byte_tokenizer(adds_start=True)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(**SHAPE, num_hidden_layers=layers, tie_word_embeddings=True, dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()

    def drawn(like):
        return Deferred(like, lambda _: (torch.randn(like.shape) * 0.02 + (like.ndim == 1)).bfloat16())

    write_tensors(folder / "model.safetensors", {key: drawn(each) for key, each in model.named_parameters()})
    return model.num_parameters()


def billion(service, folder, arguments):
    """The cap is RLIMIT_DATA, which counts all that a process has allocated, whether or not it has touched it."""
    parameters, cap = random_llama(model := folder / "llama", arguments.layers), int(arguments.cap_gb * 1e9)
    print(
        f"{parameters:,} parameters, whose weights and gradients take {8 * parameters / 1e9:.1f} GB; cap {cap / 1e9} GB"
    )
    for server in service.process.descendants():  # ranks are forked from it
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (cap, cap))
    spec = job_for(model, folder, epochs=1, chunk_size=2, optimizer={"name": "SGD", "lr": 0.01})
    job, _ = start_and_resume(service, spec | {"shard_weights": True}, 4, 3)
    print("unsharded:", flush=True)
    plain, _ = follow(service, service.client.submit(spec | {"trainer": job["spec"]["trainer"]})["id"])
    print(f"  {plain['error']}")

    service.client.download(job["id"], checkpoint := folder / "checkpoint", checkpoint="latest")
    command = [program("paceline"), "export", checkpoint, "--format", "huggingface", "--out", out := folder / "out"]
    began, peak = time.monotonic(), 0
    with subprocess.Popen(command, env=service.environment) as exporting:
        while exporting.poll() is None:
            with suppress(OSError, StopIteration):
                peak = memory(exporting.pid, "VmHWM")
            time.sleep(0.1)
    files = sorted(out.glob("*.safetensors"))
    print(f"export: {peak:,.0f} MB and {time.monotonic() - began:.0f} s, for files of {[*map(os.path.getsize, files)]}")
    exported, trained = (
        {key: each for path in files for key, each in read_tensors(path).items()},
        stored_weights(checkpoint),
    )
    assert all(torch.equal(read_rows(exported[key[6:]]), read_rows(each).bfloat16()) for key, each in trained.items())
    return plain["state"] == "failed" and "memory" in str(plain["error"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=["smollm2", "billion"])
    parser.add_argument("--model", help="a folder in the place of SmolLM2")
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--cap-gb", type=float, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, embedded("--devices", 4, "--accelerator", "cpu") as service:
        sys.exit(not {"smollm2": smollm2, "billion": billion}[arguments.run](service, Path(scratch), arguments))
