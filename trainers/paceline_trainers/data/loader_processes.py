"""Processes that load chunks of a user's Dataset ahead of the step.

Each seeds its generators as the rank would, and sends back their state with the rows. The rank takes the rows only if
its own generators are where the worker's began, and then goes on from where they ended. So workers change no bit.
"""

import itertools
import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from paceline_trainers.engine.randomness import GeneratorStates, Seeder

T = TypeVar("T")
HOST = torch.device("cpu")
AHEAD = 2
"""Chunks for each worker, as with DataLoader's `prefetch_factor`."""

_load: Callable[[list[int]], Any]


def _begin(load: Callable[[list[int]], Any]) -> None:
    global _load
    _load = load
    torch.set_num_threads(1)  # a pool of threads does not survive a fork


def _work(seed: int, indices: list[int]) -> tuple[GeneratorStates, Any, GeneratorStates]:
    Seeder(0, HOST, own_code=True).set(seed)
    return GeneratorStates(HOST), _load(indices), GeneratorStates(HOST)


@contextmanager
def _one_thread() -> Iterator[None]:
    """As in a worker, because a sum over a large image depends on the number of threads."""
    if (threads := torch.get_num_threads()) > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


class RowWorkers(Generic[T]):
    """With a `count` of 0, or for a chunk that it did not expect, it loads in the rank's own process."""

    def __init__(self, load: Callable[[list[int]], T], count: int) -> None:
        self._load, self._count = load, count
        self._pool: ProcessPoolExecutor | None = None
        self._coming: dict[tuple[int, tuple[int, ...]], Future[tuple[GeneratorStates, T, GeneratorStates]]] = {}
        self._unwanted: list[Future[Any]] = []
        """Wrong guesses. They are not cancelled, as in Python 3.11 that hangs a pool of which a process then dies."""

    def expect(self, chunks: Iterable[tuple[int, Tensor]]) -> None:
        if not self._count:
            return
        self._unwanted = [each for each in self._unwanted if not each.done()]
        if len(self._unwanted) > AHEAD * self._count:
            return
        self._pool = self._pool or ProcessPoolExecutor(
            self._count, multiprocessing.get_context("fork"), _begin, (self._load,)
        )
        earlier, self._coming = self._coming, {}
        try:
            for seed, indices in itertools.islice(chunks, AHEAD * self._count + 1):
                key = (seed, tuple(indices.tolist()))
                known = key in earlier
                self._coming[key] = earlier.pop(key) if known else self._pool.submit(_work, seed, list(key[1]))
        except BrokenProcessPool:
            print("a data worker has died; starting them again")
            self.close()
        else:
            self._unwanted += earlier.values()

    def close(self) -> None:
        """Wait for the chunks that are being loaded, and end the processes."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool, self._coming, self._unwanted = None, {}, []

    def load(self, indices: list[int]) -> T:
        wanted = tuple(indices)
        key = next((each for each in self._coming if each[1] == wanted), None)
        # After an error the chunk is loaded here, where a fault of the Dataset's recurs with its own traceback.
        if key and not (error := (future := self._coming.pop(key)).exception()):
            before, loaded, after = future.result()
            if before.matches(GeneratorStates(HOST)):
                after.restore()
                return loaded
        elif key:
            print(f"a data worker failed, so the rank loads the chunk itself: {error!r}")
        with _one_thread():
            return self._load(indices)

    def load_all(self, chunks: list[Tensor]) -> Iterator[T]:
        """For what does not depend on chance. The generators are left as they were."""
        states, seeder = GeneratorStates(HOST), Seeder(0, HOST, own_code=True)
        for at, chunk in enumerate(chunks):
            self.expect((0, chunks[each]) for each in range(at, len(chunks)))
            seeder.set(0)
            yield self.load(chunk.tolist())
        states.restore()
