"""What `memory_efficient` saves: the peak memory of two steps on 128 instances of 50 customers, and their time."""

import contextlib
import io
import multiprocessing
import os
import tempfile
import time

import torch

from benchmarks.setting import peak_growth
from paceline_trainers import train


def two_steps(batch_size, efficient):
    trainer = {"kind": "routing", "customers": 50, "instances_per_epoch": 2 * batch_size, "memory_efficient": efficient}
    trainer |= {"validation_instances": 1, "baseline_instances": 2, "warmup_epochs": 0}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        train({"trainer": trainer, "batch_size": batch_size, "epochs": 1}, folder)


def measure(efficient):
    torch.set_num_threads(1)
    two_steps(1, efficient)  # loads the libraries
    started = time.process_time()
    growth, _ = peak_growth(os.getpid(), lambda: two_steps(128, efficient))
    print(f"memory_efficient: {efficient}: {growth:,.0f} MB, {time.process_time() - started:.1f} s of CPU", flush=True)


if __name__ == "__main__":
    for efficient in (False, True):
        (process := multiprocessing.get_context("spawn").Process(target=measure, args=[efficient])).start()
        process.join()
