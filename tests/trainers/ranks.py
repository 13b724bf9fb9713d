"""Runs a function on each of several real ranks, and records what the engine reports."""

import gc
import multiprocessing
import os
import secrets
import socket
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

from paceline.spec.decisions import laid_over
from paceline_trainers.engine import Group, Reporter
from paceline_trainers.engine.checkpoints import load_state, read_weights
from paceline_trainers.engine.distributed import shared_memory
from paceline_worker.runtime.server import WARM_IMPORTS

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "sklearn.datasets", "tests.trainers.jobs", *WARM_IMPORTS])


def _rank(function, arguments, device, rank, size, listener):
    gc.freeze()
    torch.set_num_threads(1)
    shared_memory.MOST_RANKS = 3  # so that four ranks go through gloo, as those on several machines do
    gpus = torch.cuda.device_count() if device == "cuda" else 0  # with too few, ranks share them through gloo
    group = Group(torch.device(device, rank % gpus) if gpus else torch.device(device), rank, size)
    if size > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        group.join(*listener.getsockname(), 60, listener.fileno() if rank == 0 else None, shares_gpu=size > gpus)
    try:
        return function(group, *arguments)
    except Exception as error:
        return {"error": getattr(error, "kind", type(error).__name__), "message": str(error)}


def _in_its_own_process(*arguments):
    """It ends with the rank, as the others must see. One pool with `max_tasks_per_child` hangs if a rank ends early."""
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(_rank, *arguments).result()


def on_ranks(size, function, *arguments, device="cpu", forked=False):
    """Each rank's result of `function(group, *arguments)`; for an exception, its kind and message.

    `forked` ranks are copies of this process, and so need not import again what it has, such as transformers.
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ProcessPoolExecutor(size, multiprocessing.get_context("fork")) if forked else ThreadPoolExecutor(size) as pool,
    ):
        run = _rank if forked else _in_its_own_process
        futures = [pool.submit(run, function, arguments, device, rank, size, listener) for rank in range(size)]
        return [future.result() for future in futures]


def first_rank(size, function, *arguments, **options):
    first, *_ = results = on_ranks(size, function, *arguments, **options)
    assert not any(isinstance(each, dict) for each in results), results
    return first


def new_folder(group, parent):
    """The same on every rank, as each writes its shard of a checkpoint there."""
    name = torch.tensor(secrets.randbits(63), device=group and group.device)
    if group:
        group.broadcast(name)
    (folder := parent / f"{name.item():x}").mkdir(exist_ok=True)
    return folder


def assert_same_training(one, other):
    """In the weights, the optimizers' and the trainer's state, and the metrics."""
    assert one.epochs == other.epochs
    states = [load_state(each.latest) for each in (one, other)]
    torch.testing.assert_close(one.weights, other.weights, rtol=0, atol=0)
    for key in ("optimizers", "averages", "trainer"):
        torch.testing.assert_close(*(state[key] for state in states), rtol=0, atol=0, equal_nan=True)


class Recorder(Reporter):
    """Asks for a stop during update number `stop_at`, from 1. `spec` is `given`, with all that was decided."""

    def __init__(self, stop_at=None, given=None):
        self.epochs, self.saved, self.events, self.advice = [], [], [], []
        self.spec, self.decisions = given.model_dump(mode="json") if given else {}, {}
        self.results = self.last_progress = None
        self.figures, self.kinds = {}, []
        self._stop_at = stop_at
        self._updates = 0

    def stop_requested(self):
        self._updates += 1
        return self._updates == self._stop_at

    def event(self, kind, message, step=None):
        (self.advice if kind == "advice" else self.events).append(message)  # advice depends on the clock
        self.kinds.append(kind)

    def progress(self, progress):
        self.last_progress = progress

    def figure(self, name, step, figure):
        self.figures[name] = figure

    def summary(self, values):
        self.results = values

    def decided(self, decided):
        self.decisions |= decided
        self.spec = laid_over(self.spec, decided)

    def epoch(self, epoch, step, seconds, values):
        self.epochs.append({"epoch": epoch, "step": step, **values})

    def checkpoint(self, saved):
        self.saved.append(saved)

    @property
    def latest(self):
        return self.saved[-1].folder

    @property
    def weights(self):
        return read_weights(self.latest)
