"""An all-gather through shared memory, for ranks on one machine's CPUs. gloo would send it all through sockets."""

import mmap
import os
import secrets
import select
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor

from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.errors import PeerLostError

MOST_RANKS = 8
"""Each rank reads every rank's rows, so with more of them an all-reduce moves less."""


class SharedRows:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._is_possible = group.device.type == "cpu" and group.size <= MOST_RANKS
        self._link: _Link | None = None
        self._boards: list[Tensor] = []
        """They take turns, as a rank may write its next rows while another still reads the last."""

    def gather(self, own: Sequence[Tensor], counts: Sequence[int]) -> Tensor | None:
        """All ranks' rows, to be read before the next call. `counts` has their number for each rank.

        If the ranks cannot share memory, they all get None.
        """
        rows, first = sum(counts), sum(counts[: self._group.rank])
        if self._is_possible and (not self._boards or len(self._boards[0]) < rows):
            self._link = _link_all_ranks(self._group, 2 * rows * own[0].nbytes)
            self._is_possible = self._link is not None
            self._boards = list(self._link.memory.view(2, rows, -1)) if self._link else []
        if not self._link:
            return None
        self._boards.reverse()
        for place, row in enumerate(own, first):
            self._boards[0][place].copy_(row)
        self._link.barrier()
        return self._boards[0][:rows]


class _Link:
    """The memory, and a pipe to and from each other rank. All of it is opened through rank 0's descriptors."""

    def __init__(self, group: Group, memory: Path, pipes: Sequence[Sequence[Path]]) -> None:
        self._group = group
        with memory.open("r+b") as file:
            self.memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.float32)
        others = [rank for rank in range(group.size) if rank != group.rank]
        self._outgoing = {rank: self._open(pipes[group.rank][rank], os.O_WRONLY) for rank in others}
        self._incoming = {rank: self._open(pipes[rank][group.rank], os.O_RDONLY) for rank in others}

    def _open(self, pipe: Path, mode: int) -> int:
        descriptor = os.open(pipe, mode)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def barrier(self) -> None:
        """gloo's takes several threads to wake. Like that one, this fails if a rank has ended or is too late."""
        began, seconds = time.perf_counter(), self._group.timeout_seconds
        for pipe in self._outgoing.values():
            with suppress(BrokenPipeError):  # its other pipe has closed too
                os.write(pipe, b"\0")
        for rank, pipe in self._incoming.items():
            (waiting := select.poll()).register(pipe, select.POLLIN)
            if not waiting.poll(1000 * seconds):
                raise PeerLostError(f"rank {rank} has sent no gradients for {seconds:g} s")
            if not os.read(pipe, 1):
                raise PeerLostError(f"rank {rank} has ended")
        self._group.stopwatch.add("communication", began)


def _link_all_ranks(group: Group, size: int) -> _Link | None:
    """Nothing has a name in any folder, so nothing is left behind however the ranks end."""
    token, descriptors, link = secrets.randbits(63), [-1] * (1 + group.size**2), None
    with ExitStack() as opened:
        if group.rank == 0:
            with suppress(OSError):
                opened.callback(os.close, memory := os.memfd_create(f"paceline-{token}"))
                os.ftruncate(memory, size)
                made = [memory]
                while len(made) < len(descriptors):
                    reading, writing = os.pipe()
                    os.close(writing)
                    opened.callback(os.close, reading)
                    made.append(reading)
                descriptors = made
        group.broadcast(address := torch.tensor([os.getpid(), token, *descriptors]))
        pid, token, *descriptors = address.tolist()
        path, *pipes = (Path(f"/proc/{pid}/fd/{each}") for each in descriptors)
        with suppress(OSError):
            # On another machine, that path leads nowhere, or to some other process's file.
            if str(path.readlink()).startswith(f"/memfd:paceline-{token} "):
                link = _Link(group, path, [pipes[rank :: group.size] for rank in range(group.size)])
        group.sum(failures := torch.tensor(float(link is None)))
    return None if failures else link
