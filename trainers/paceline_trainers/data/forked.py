"""Processes for work whose time is mostly Python's, such as decoding small images."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Generic, TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_PROCESSES = 16

_inherited: Callable[[Any], Any]


def share_of_cores() -> int:
    """The processes that suit this rank, before it has chosen how many threads to compute on."""
    return min(torch.get_num_threads(), MAX_PROCESSES)


def _begin(work: Callable[[Any], Any]) -> None:
    global _inherited
    _inherited = work
    torch.set_num_threads(1)  # a pool of threads does not survive a fork


def _work(task: Any) -> Any:
    return _inherited(task)


class Forked(Generic[Task, Result]):
    """They inherit `work` with all that it refers to, and only tasks and results are sent. Any thread may call it."""

    def __init__(self, work: Callable[[Task], Result], count: int) -> None:
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (work,))
        self._pool.submit(int).result()  # they are forked now, as later they could inherit the locks of threads

    def __call__(self, task: Task) -> Result:
        return next(self.map([task]))

    def map(self, tasks: Iterable[Task]) -> Iterator[Result]:
        return self._pool.map(_work, tasks)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
