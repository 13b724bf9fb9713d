"""How many of a CPU's threads a job computes on. Rounding depends on that, so no clock or load has a say in it."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import nn

from paceline.spec import JobSpec
from paceline_trainers.data.description import Description
from paceline_trainers.engine import Trainer

WORK_OF_ONE_THREAD = 40_000_000
"""In multiply-adds. A chunk takes work / n on n threads, and about n times this to set them going and to gather them.
The sum is least where n is the square root of the ratio."""
UPDATE_WORK = 16
"""Stepping a weight takes about as long as so many multiply-adds, as it waits for memory."""
PATCHES = 200
"""Of an image, in a vision transformer."""
UNKNOWN_VALUES = 1024
"""The numbers in a row of the user's own, if its shape is not known."""

_CONVOLUTION = nn.modules.conv._ConvNd


@contextmanager
def without_spinning() -> Iterator[None]:
    """For a process that did not start with a limit on spinning, as OpenMP reads that only when it is loaded.

    GNU OpenMP hardly spins while it has more threads than there are cores. So one thread holds a pool of so many, which
    sleep, and which end with it.
    """
    with ThreadPoolExecutor(1, thread_name_prefix="sleepers") as holder:
        is_chosen = os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}
        if sys.platform == "linux" and torch.get_num_threads() > 1 and not is_chosen:
            loaded = ctypes.CDLL(None)
            holder.submit(loaded.GOMP_parallel, loaded.getpid, None, len(os.sched_getaffinity(0)) + 1, 0).result()
        yield


def threads_for(spec: JobSpec, trainer: Trainer, data: Description, most: int) -> int:
    """The same for any number of ranks, as it follows the chunk and not a rank's share of the batch."""
    if spec.resources.max_threads:
        return min(most, spec.resources.max_threads)
    work = max((_work(spec, part.module, data) for part in trainer.parts.values()), default=0)
    return max(1, min(most, math.isqrt(int(work / WORK_OF_ONE_THREAD))))


def _work(spec: JobSpec, network: nn.Module, data: Description) -> float:
    """About the multiply-adds of a chunk's forward pass, from the number of times that each weight is used."""
    rows = min(spec.rows_a_chunk, spec.decided_batch_size)
    positions = _positions(spec, network, data)
    pixels = (math.prod(data.shape[1:]) if data.shape else UNKNOWN_VALUES) / 4  # most layers follow a pooling
    work = 0.0
    for module in network.modules():
        is_looked_up = isinstance(module, nn.Embedding | nn.EmbeddingBag) or _is_our_own(module)
        uses = pixels if isinstance(module, _CONVOLUTION) else 0 if is_looked_up else positions
        for weights in module.parameters(recurse=False):
            work += weights.numel() * (rows * uses + UPDATE_WORK * weights.requires_grad)
    return work


def _is_our_own(module: nn.Module) -> bool:
    """Our networks keep their matrices in torch's layers, and only tables and scales outside them."""
    return type(module).__module__.startswith("paceline_trainers.")


def _positions(spec: JobSpec, network: nn.Module, data: Description) -> float:
    """The tokens, patches, nodes or members of an ensemble for which a row goes through each dense layer."""
    convolves = any(isinstance(each, _CONVOLUTION) for each in network.modules())
    if data.base:  # with no convolution, an image model is only the head on its stored features
        return (PATCHES if convolves else 1) if data.has_images else max(1, data.base.mean_tokens)
    if not spec.trainer.factories():
        members = getattr(getattr(spec.trainer, "network", None), "members", None)
        return members or getattr(spec.trainer, "customers", 1)
    # The first layer takes a row in pieces, or whole.
    for module in () if convolves else network.modules():
        if isinstance(module, nn.Linear | nn.RNNBase | nn.Embedding):
            width = getattr(module, "in_features", None) or getattr(module, "input_size", 1)
            return max(1, (math.prod(data.shape) if data.shape else UNKNOWN_VALUES) // width)
    return 1
