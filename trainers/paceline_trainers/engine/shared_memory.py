"""An all-gather through shared memory, for ranks on one machine's CPUs. gloo would send it all through sockets."""

import mmap
import os
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor

from paceline_trainers.engine.group import Group

MOST_RANKS = 8
"""Each rank reads every rank's rows, so with more of them an all-reduce moves less."""


class SharedRows:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._is_possible = group.device.type == "cpu" and group.size <= MOST_RANKS
        self._boards: list[Tensor] = []
        """They take turns, as a rank may write its next rows while another still reads the last."""
        self._token = torch.zeros(1)

    def gather(self, own: Sequence[Tensor], counts: Sequence[int]) -> Tensor | None:
        """All ranks' rows, to be read before the next call. `counts` has their number for each rank.

        If the ranks cannot share memory, they all get None.
        """
        rows, first = sum(counts), sum(counts[: self._group.rank])
        if self._is_possible and (not self._boards or len(self._boards[0]) < rows):
            memory = _map_on_all_ranks(self._group, 2 * rows * own[0].nbytes)
            self._is_possible = memory is not None
            self._boards = [] if memory is None else list(memory.view(2, rows, -1))
        if not self._is_possible:
            return None
        self._boards.reverse()
        for place, row in enumerate(own, first):
            self._boards[0][place].copy_(row)
        self._group.sum(self._token)  # it waits for the others, and fails as any collective does if one is lost
        return self._boards[0][:rows]


def _map_on_all_ranks(group: Group, size: int) -> Tensor | None:
    """The memory has no name in any folder, so nothing is left behind however the ranks end."""
    token, descriptor, memory = secrets.randbits(63), -1, None
    with ExitStack() as opened:
        if group.rank == 0:
            with suppress(OSError):
                made = os.memfd_create(f"paceline-{token}")
                opened.callback(os.close, made)
                os.ftruncate(made, size)
                descriptor = made
        group.broadcast(address := torch.tensor([os.getpid(), descriptor, token]))
        pid, descriptor, token = address.tolist()
        with suppress(OSError):
            # On another machine, that path leads nowhere, or to some other process's file.
            if str((path := Path(f"/proc/{pid}/fd/{descriptor}")).readlink()).startswith(f"/memfd:paceline-{token} "):
                with path.open("r+b") as file:
                    memory = mmap.mmap(file.fileno(), size)
        group.sum(failures := torch.tensor(float(memory is None)))
    return None if failures or memory is None else torch.frombuffer(memory, dtype=torch.float32)
