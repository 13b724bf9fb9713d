"""Which shards of a checkpoint a worker needs, and which it may leave unstored."""

from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.formats.checkpoint import Sharding
from paceline.plane.retention import surplus_of_shards


def owners(rows, ranks):
    return [rank for rank, part in enumerate(torch.arange(rows).chunk(ranks)) for _ in part]


@given(st.lists(st.integers(0, 40), max_size=3), st.integers(1, 9), st.integers(1, 9), st.sets(st.integers(0, 8)))
def test_readers_need_just_the_shards_that_hold_their_rows(lengths, writers, size, readers):
    pairs = (pair for rows in lengths for pair in zip(owners(rows, writers), owners(rows, size), strict=True))
    expected = {writer for writer, reader in pairs if reader in readers}
    assert Sharding(ranks=writers, rows=lengths).read_by(readers, size) == expected


def stored_by_a_worker(every, keep_last, best):
    """Of 400 checkpoints, where an upload takes as long as `every` of them."""
    waiting, stored = [], []
    for serial in range(1, 401):
        waiting.append(SimpleNamespace(step=serial, improved=serial == best))
        dropped = surplus_of_shards(waiting, [each.step for each in waiting], keep_last)
        waiting = [each for each in waiting if each not in dropped]
        assert len(waiting) <= max(2, keep_last) + 1
        if serial % every == 0:
            stored.append(waiting.pop(0))
    return {each.step for each in stored + waiting}


@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.integers(1, 4), st.integers(1, 400))
def test_slow_workers_keep_few_shards_and_still_complete_checkpoints(speeds, keep_last, best):
    whole = sorted(set.intersection(*(stored_by_a_worker(each, keep_last, best) for each in speeds)))
    assert {best, 400} <= set(whole)
    assert max(later - earlier for earlier, later in zip([0, *whole], whole, strict=False)) <= 64
