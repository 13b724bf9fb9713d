"""The order of streamed rows, and the index that it comes from."""

import tracemalloc

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_trainers.data.streaming.index import Block, Index
from paceline_trainers.data.streaming.order import RowOrder, Windows


def order_of(counts, lanes, batch_size, seed=0):
    return RowOrder(np.array(counts), Windows(len(counts), lanes, seed), seed, batch_size)


def epoch_of(order, epoch):
    return [order.rows(epoch * order.batches_per_pass + each) for each in range(order.batches_per_pass)]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=40).filter(sum),
    st.integers(1, 50),
    st.integers(1, 40),
    st.integers(0, 3),
)
def test_each_epoch_has_every_row_once_whatever_the_blocks(counts, lanes, batch_size, epoch):
    batches = epoch_of(order_of(counts, lanes, batch_size), epoch)
    assert sorted(np.concatenate(batches)) == list(range(sum(counts)))
    assert all(len(each) == batch_size for each in batches[:-2])
    assert all(1 <= len(each) <= batch_size for each in batches)


def test_a_batch_does_not_depend_on_those_that_were_drawn_before_it():
    whole = epoch_of(order_of([17] * 50, 8, 32), 2)
    for index in (20, 0, 26):
        assert order_of([17] * 50, 8, 32).rows(2 * len(whole) + index).tolist() == whole[index].tolist()


def test_each_epoch_and_each_seed_has_its_own_windows():
    firsts = [Windows(640, 64, seed).blocks(epoch, 0).tolist() for seed in range(3) for epoch in range(3)]
    assert len(set(map(tuple, firsts))) == 9


def test_batches_of_blocks_that_are_sorted_by_class_are_as_mixed_as_a_full_shuffles():
    batches = epoch_of(order_of([100] * 640, 64, 200), 0)
    shares = np.array([np.bincount(each // 6400, minlength=10) / 200 for each in batches])
    assert shares.std() < 1.1 * np.sqrt(0.1 * 0.9 / 200)  # that of a binomial


def test_the_order_is_the_one_that_stored_jobs_resume_with():
    assert order_of([5] * 12, 3, 6, seed=7).rows(13).tolist() == [18, 43, 30, 19, 33, 32]


def test_a_billion_rows_are_indexed_and_ordered_in_under_200_megabytes():
    blocks = (Block(n // 100, n % 100 << 20, n % 100 + 1 << 20, n % 100 * 10_000, 10_000) for n in range(100_000))
    stored = Index.of(blocks, {}).to_bytes()
    tracemalloc.start()
    index = Index.from_bytes(stored)
    order = RowOrder(index.counts, Windows(len(index), 64, 0), 0, 512)
    rows = order.rows(3 * order.batches_per_pass - 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (index.rows, len(set(rows.tolist()))) == (10**9, 512)
    assert peak < 200e6
