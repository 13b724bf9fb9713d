"""The process group of one attempt, and the few collectives that the engine uses."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from paceline_trainers.engine.errors import PeerLostError
from paceline_trainers.engine.reporting.stopwatch import Stopwatch

_OWN_FAULT = re.compile(
    r"cuda (error|failure)|ncclUnhandledCudaError|ncclInvalid(Usage|Argument)|out of memory|bad_alloc|CPUAllocator",
    re.IGNORECASE,
)
"""Failures of this rank's own device, memory or setup. torch raises them with the class of a broken connection."""


class Group:
    """As constructed, a group of one rank, for which every collective is free."""

    def __init__(self, device: torch.device | None = None, rank: int = 0, size: int = 1) -> None:
        self.device = device or torch.device("cpu")
        if self.device.type == "cuda":
            # cuBLAS reads this when it starts, and is deterministic only with it.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            self.device = torch.device("cuda", self.device.index or 0)
            torch.cuda.set_device(self.device)
        self.rank = rank
        self.size = size
        self.stopwatch = Stopwatch()
        self.timeout_seconds = 0.0
        """How long a rank waits for the others, once it has joined them."""
        self._sums: list[Any] = []

    def join(
        self, host: str, port: int, timeout_seconds: float, listener: int | None = None, shares_gpu: bool = False
    ) -> None:
        """Meet the other ranks. Rank 0 serves the rendezvous, on the listening socket `listener` if given."""
        self.timeout_seconds, timeout = timeout_seconds, timedelta(seconds=timeout_seconds)
        nccl = self.device.type == "cuda" and not shares_gpu  # it refuses two ranks on one GPU
        with self.talking():
            store = dist.TCPStore(  # type: ignore[attr-defined]
                host, port, self.size, self.rank == 0, timeout, wait_for_workers=False, master_listen_fd=listener
            )
            dist.init_process_group(
                "nccl" if nccl else "gloo",
                store=store,
                rank=self.rank,
                world_size=self.size,
                timeout=timeout,
                device_id=self.device if nccl else None,
            )

    def sum(self, tensor: Tensor) -> None:
        self._collective(lambda: dist.all_reduce(tensor))

    def begin_sum(self, tensor: Tensor) -> None:
        """Start an asynchronous all-reduce. Do not touch the tensor before `finish_sums`."""
        self._collective(lambda: self._sums.append(dist.all_reduce(tensor, async_op=True)))

    def finish_sums(self) -> None:
        while self._sums:
            self._collective(self._sums.pop(0).wait)

    def begin_exchange(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Start an all-to-all, in which each rank sends every rank as many rows as `counts` has for it.

        Returns the rows that will have arrived after `finish_sums`, in the order of their senders.
        """
        received, sent = rows.new_empty(sum(counts), rows.shape[1]), [counts[self.rank]] * self.size
        self._collective(lambda: self._sums.append(dist.all_to_all_single(received, rows, counts, sent, async_op=True)))
        return received

    def join_slices(self, own: Tensor, whole: Tensor) -> None:
        """Fill `whole` with each rank's slice of it."""
        self._collective(lambda: dist.all_gather(list(whole.chunk(self.size)), own))

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Give every rank the values of the rank `source`."""
        self._collective(lambda: dist.broadcast(tensor, src=source))

    def gather(self, tensor: Tensor) -> Tensor:
        """Each rank's tensor, stacked in the order of the ranks."""
        stacked = tensor.new_zeros(self.size, *tensor.shape)
        stacked[self.rank] = tensor
        self.sum(stacked)
        return stacked

    def aside(self) -> Callable[[Tensor], Tensor]:
        """A `gather` of CPU tensors for another thread, on connections of its own. Every rank must call this."""
        with self.talking():
            ranks = dist.new_group(backend="gloo", timeout=timedelta(days=1))  # another rank's disk may be slow

        def gather(tensor: Tensor) -> Tensor:
            stacked = tensor.new_empty(self.size, *tensor.shape)
            try:
                dist.all_gather(list(stacked), tensor, group=ranks)
            except RuntimeError as error:
                raise PeerLostError(str(error)) from error
            return stacked

        return gather

    def finish(self) -> None:
        """Wait until every rank has all that was sent to it. NCCL only queues a send, and an exit would drop it."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._collective(dist.barrier)

    def _collective(self, call: Callable[[], object]) -> None:
        if self.size > 1:
            with self.talking():
                call()

    @contextmanager
    def talking(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except RuntimeError as error:
            # NCCL names the cause in its last lines, and torch may append a C++ stack trace.
            message = " ".join(str(error).partition("\nException raised from")[0].split())
            if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError) or _OWN_FAULT.search(message):
                raise
            raise PeerLostError(message) from error
        self.stopwatch.add("communication", start)
