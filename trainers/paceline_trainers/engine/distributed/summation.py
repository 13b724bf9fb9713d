"""The one order in which a batch's chunks are added up, whatever the number of ranks.

It is a binary tree over the chunks' indices, in which each left child has the largest power of two of leaves. A rank
adds up the whole subtrees within its own run of chunks, and the rest of the tree is finished from those.
"""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache

from torch import Tensor

Subtree = tuple[int, int]
"""Its first chunk, and the one after its last."""
Add = Callable[[Tensor, Tensor], Tensor]


def share_of(rank: int, ranks: int, count: int) -> range:
    """A run of `count` pieces of work. Rank 0 always has the first."""
    return range(math.ceil(rank * count / ranks), math.ceil((rank + 1) * count / ranks))


def _children(first: int, end: int) -> tuple[Subtree, Subtree]:
    middle = first + (1 << (end - first - 1).bit_length() - 1)
    return (first, middle), (middle, end)


@lru_cache(4096)
def subtrees(start: int, stop: int, tree: Subtree) -> tuple[Subtree, ...]:
    """The fewest whole subtrees that have the chunks from `start` up to `stop`, from left to right."""
    first, end = tree
    if max(start, first) >= min(stop, end):
        return ()
    if start <= first and end <= stop:
        return (tree,)
    return tuple(each for child in _children(first, end) for each in subtrees(start, stop, child))


@lru_cache(256)
def subtrees_by_rank(ranks: int, chunks: int) -> tuple[tuple[Subtree, ...], ...]:
    runs = (share_of(rank, ranks, chunks) for rank in range(ranks))
    return tuple(subtrees(run.start, run.stop, (0, chunks)) for run in runs)


def finish(sums: Mapping[Subtree, Tensor], tree: Subtree, add: Add = Tensor.add_) -> Tensor:
    """The sum of `tree`, from those of subtrees that make it up. By default, it overwrites them."""
    if tree in sums:
        return sums[tree]
    left, right = _children(*tree)
    return add(finish(sums, left, add), finish(sums, right, add))
