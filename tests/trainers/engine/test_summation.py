"""The order in which chunks are added, and optimizer state that is sharded over the ranks."""

import os
import time
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paceline.spec import SpecError, TrainingSpec, validate
from paceline_trainers.engine import Group, Losses, Part, Reporter, Splits, TensorSource
from paceline_trainers.engine.distributed import gradients
from paceline_trainers.engine.distributed.shared_memory import SharedRows
from paceline_trainers.engine.distributed.summation import finish, subtrees_by_rank
from paceline_trainers.engine.train_state import TrainState
from tests.trainers.ranks import assert_same_training, first_rank, on_ranks
from tests.trainers.toys import Game, Line, fit, points


def pairwise(values):
    """Neighbours are added, level by level, and an odd one out moves up as it is."""
    while len(values) > 1:
        values = [
            values[at] + values[at + 1] if at + 1 < len(values) else values[at] for at in range(0, len(values), 2)
        ]
    return values[0]


@given(st.integers(1, 70), st.integers(1, 20))
def test_any_ranks_subtrees_add_up_to_the_bits_of_the_pairwise_sum(chunks, ranks):
    values = list(torch.randn(chunks, 50, generator=torch.Generator().manual_seed(chunks)))
    sums = {tree: pairwise(values[slice(*tree)]).clone() for each in subtrees_by_rank(ranks, chunks) for tree in each}
    assert sum(end - first for first, end in sums) == chunks
    assert torch.equal(finish(sums, (0, chunks)), pairwise(values))


class Dot(Line):
    def step(self, run):
        run.update(lambda chunk: Losses(model=self.line(chunk.x).mean()), run.source.fetch(torch.arange(16 * 13)))


@pytest.mark.parametrize("bucket_bytes", [1 << 20, 4])
def test_one_rank_adds_its_chunks_pairwise(bucket_bytes, monkeypatch):
    monkeypatch.setattr(gradients, "BUCKET_BYTES", bucket_bytes)
    rows = points(16 * 13)
    state = TrainState(Dot, TrainingSpec(chunk_size=16), Splits(TensorSource(rows)), Group(), False, Reporter())
    state.step()
    weight = torch.zeros(1, 3, requires_grad=True)
    each = [torch.autograd.grad((x @ weight.T).mean() * (1 / 13), weight)[0] for x in rows["x"].split(16)]
    assert torch.equal(state.trainer.line.weight.grad, pairwise(each))
    assert not torch.equal(pairwise(each), sum(each))


class Wide(Line):
    """With a weight in another memory format, a sparse gradient, a scalar, and losses in two pieces."""

    def __init__(self):
        self.convolution = nn.Conv2d(3, 20, 3, padding=1).to(memory_format=torch.channels_last)
        self.net = nn.ModuleList([self.convolution, nn.Linear(20, 33), nn.Embedding(2, 33, sparse=True)])
        self.net.scale = nn.Parameter(torch.tensor(0.5))
        self.parts = {"model": Part(self.net)}

    def objective(self, chunk):
        for sign in (1, -1):
            hidden = self.net[1](self.convolution(sign * chunk.x[:, :, None, None]).flatten(1).tanh())
            error = (self.net.scale * hidden + self.net[2](chunk.row % 2)).mean(1) - chunk.y
            yield Losses(model=error.square().mean(), metrics={"error": error.mean()})


class OnePiece(Wide):
    def __init__(self):
        super().__init__()
        self.net[2].sparse = False

    def objective(self, chunk):
        return next(super().objective(chunk))


def fit_in_buckets(group, size, *arguments):
    with mock.patch.object(gradients, "BUCKET_BYTES", size):
        return fit(group, *arguments)


@pytest.mark.parametrize("build", [Wide, OnePiece])
def test_large_gradients_go_in_buckets_and_have_the_same_bits_on_any_ranks(build, tmp_path):
    spec = {"batch_size": 26, "chunk_size": 2, "epochs": 2, "clip_norm": 0.5}
    one, *others = (first_rank(ranks, fit_in_buckets, 200, build, spec, tmp_path, 55) for ranks in (1, 2, 3))
    for other in others:
        assert_same_training(other, one)


def fit_counting_shared_memory(group, blind_rank, *arguments):
    """To the blind rank, rank 0's descriptor is some other file, as it could be on another machine."""
    results, real = [], SharedRows.gather
    with (
        mock.patch("os.readlink", (lambda _: "/memfd:other (deleted)") if group.rank == blind_rank else os.readlink),
        mock.patch.object(SharedRows, "gather", lambda *given: results.append(real(*given)) or results[-1]),
    ):
        recorder = fit(group, *arguments)
    recorder.shared = sum(each is not None for each in results)
    return recorder


@pytest.mark.parametrize(("ranks", "blind_rank"), [(2, None), (3, None), (2, 1), (3, 2)])
def test_ranks_sum_in_shared_memory_only_if_all_can_and_get_the_same_bits_either_way(ranks, blind_rank, tmp_path):
    """Each epoch's last batch has fewer chunks than there are ranks."""
    spec = {"batch_size": 26, "chunk_size": 2, "epochs": 2, "clip_norm": 0.5}
    results = on_ranks(ranks, fit_counting_shared_memory, blind_rank, Wide, spec, tmp_path, 54)
    assert [each.shared for each in results] == [0 if blind_rank else 6] * ranks
    assert_same_training(results[0], fit(None, Wide, spec, tmp_path, 54))


def gather_ever_more(group):
    """Rank 1 reads late, when rank 0 has already written its next rows."""
    shared, seen = SharedRows(group), []
    for turn, count in enumerate((1, 1, 1, 3, 3, 2)):
        rows = shared.gather([torch.full((5,), 10.0 * turn + group.rank)] * (count if group.rank else 1), [1, count])
        time.sleep(0.02 * group.rank)
        seen.append(rows[:, 4].tolist())
    return seen


def test_shared_rows_grow_and_are_not_overwritten_while_a_slow_rank_reads():
    expected = [[0, 1], [10, 11], [20, 21], [30, 31, 31, 31], [40, 41, 41, 41], [50, 51, 51]]
    assert on_ranks(2, gather_ever_more) == [expected, expected]


def gather_until_the_last_rank_fails(group, how):
    shared, row = SharedRows(group), [torch.zeros(5)]
    shared.gather(row, [1] * group.size)
    group.timeout_seconds = 0.3 if how == "hangs" else 50
    if group.rank == group.size - 1:
        return time.sleep(1.5 if how == "hangs" else 0)
    return shared.gather(row, [1] * group.size)


@pytest.mark.parametrize(
    ("how", "message"), [("ends", "rank 1 has ended"), ("hangs", "rank 1 has sent no gradients for 0.3 s")]
)
def test_a_rank_that_ends_or_hangs_between_shared_sums_is_a_lost_peer(how, message):
    assert on_ranks(2, gather_until_the_last_rank_fails, how) == [{"error": "PeerLostError", "message": message}, None]


def count_descriptors_around_sums(group):
    before, shared = psutil.Process().num_fds(), SharedRows(group)
    for count in (1, 2, 3):
        shared.gather([torch.zeros(5)] * count, [count] * group.size)
    during = psutil.Process().num_fds()
    del shared
    return during - before, psutil.Process().num_fds() - before


def test_shared_rows_hold_their_memory_and_two_pipes_for_each_other_rank_and_then_nothing():
    assert on_ranks(3, count_descriptors_around_sums) == [(1 + 2 * 2, 0)] * 3


ADAM = {"name": "AdamW", "lr": 0.01, "args": {"amsgrad": True}, "groups": [{"match": "1", "lr_scale": 2}]}
SGD = {"name": "SGD", "lr": 0.01, "args": {"momentum": 0.9}}


@pytest.mark.parametrize(("build", "optimizer"), [(Wide, ADAM), (Wide, SGD), (Game, {"name": "Adam"})])
def test_sharding_changes_no_bit_and_its_checkpoint_suits_any_ranks(build, optimizer, tmp_path):
    spec = {"batch_size": 8, "chunk_size": 2, "epochs": 4, "optimizer": optimizer, "ema_decay": 0.9, "clip_norm": 1}
    whole, resume = fit(None, build, spec, tmp_path, 30), None
    for ranks, shard, stop_at in ((3, True, 4), (1, False, 2), (4, True, 3), (2, True, None)):
        moved = first_rank(ranks, fit, build, spec | {"shard_optimizer": shard}, tmp_path, 30, None, resume, stop_at)
        resume = moved.latest
    whole.epochs = whole.epochs[-len(moved.epochs) :]
    assert_same_training(moved, whole)


class Large(Line):
    def __init__(self):
        self.line = nn.Sequential(nn.Linear(3, 300), nn.Linear(300, 300), nn.Linear(300, 1))
        self.parts, self.seen = {"model": Part(self.line)}, []


def largest_share(group):
    state = TrainState(
        Large, TrainingSpec(shard_optimizer=True), Splits(TensorSource(points(8))), group, False, Reporter()
    )
    state.step()
    held = sum(each.numel() for entry in state.optimizers["model"].optimizer.state.values() for each in entry.values())
    return (
        group.gather(torch.tensor(held)).max() / sum(2 * each.numel() for each in state.modules.parameters())
    ).item()


def test_each_of_four_ranks_keeps_a_quarter_of_adams_state():
    assert np.isclose(first_rank(4, largest_share), 0.25, atol=0.005)
    with pytest.raises(SpecError, match="shard_optimizer: works with Adam, AdamW, SGD, and not with Adafactor"):
        validate(TrainingSpec, {"shard_optimizer": True, "optimizer": "Adafactor"})
