"""Each short cut gives the bits of the long way, and a job's time is put down to what took it."""

import copy
import threading
import time
from unittest import mock

import pytest
import torch
from torch import nn

from paceline_trainers.engine import Group, Losses, Part, TensorSource
from paceline_trainers.engine.distributed import gradients
from paceline_trainers.engine.optim.adam import DirectAdam
from tests.harness.results import largest_difference
from tests.trainers.ranks import on_ranks
from tests.trainers.test_conformance import every_device
from tests.trainers.toys import Line, fit


@every_device
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True, "betas": (0.5, 0.9), "eps": 0.1}])
def test_direct_adam_has_the_bits_of_torchs_through_skips_and_a_reload(kind, options, device):
    def optimizer_of(network):
        groups = [{"params": [network.weight], "weight_decay": 0.3}, {"params": [network.bias], "lr": 0.5}]
        return kind(groups, fused=True, **options)

    theirs = copy.deepcopy(ours := nn.Linear(5, 4, device=device))
    driven, plain = optimizer_of(ours), optimizer_of(theirs)
    direct = DirectAdam(driven)
    for step in range(8):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = other.grad = torch.randn_like(one)
        driven.param_groups[0]["lr"] = plain.param_groups[0]["lr"] = 0.1 / (1 + step)
        direct.step(skip=torch.tensor(float(step in (0, 3)), device=device) if step < 6 else None)
        if step not in (0, 3):
            plain.step()
        if step == 4:
            driven.load_state_dict(copy.deepcopy(driven.state_dict()))
    assert largest_difference(ours.state_dict(), theirs.state_dict()) == 0
    torch.testing.assert_close(driven.state_dict()["state"], plain.state_dict()["state"], rtol=0, atol=0)


def test_a_dead_units_moment_ends_at_zero_and_its_weights_have_the_bits_of_torchs():
    """By itself, 0.9 times the least subnormal number rounds back to that number."""
    theirs = copy.deepcopy(ours := nn.Linear(40, 1, bias=False))
    driven, plain = (torch.optim.AdamW(each.parameters(), fused=True) for each in (ours, theirs))
    direct = DirectAdam(driven)
    for step in range(1100):
        ours.weight.grad = theirs.weight.grad = torch.randn(1, 40) * (torch.arange(40) >= (20 if step else 0))
        direct.step(skip=None)
        plain.step()
    flushed, kept = driven.state[ours.weight]["exp_avg"][0], plain.state[theirs.weight]["exp_avg"][0]
    assert kept[:20].all()
    assert not flushed[:20].any()
    assert torch.equal(flushed[20:], kept[20:])
    assert torch.equal(ours.weight, theirs.weight)


class Deep(Line):
    """Its middle layer takes part only in chunks that begin with an even row, which differs from rank to rank."""

    def __init__(self, under_way):
        self.under_way = under_way
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))
        self.parts = {"model": Part(self.layers)}
        self.seen = []

    def objective(self, chunk):
        x = self.layers[0](chunk.x)
        x.register_hook(lambda _: self.seen.append(len(self.under_way)))
        for layer in self.layers[1 + int(chunk.row[0]) % 2 :]:
            x = layer(x).tanh()
        return Losses(model=(x.sum(1) - chunk.y).square().mean())


def fit_in_buckets(group, size, *arguments):
    under_way, finish = [], group.finish_sums

    def noting(begin):
        return lambda *given: under_way.append(begin) or begin(*given)

    group.begin_sum, group.begin_exchange = noting(group.begin_sum), noting(group.begin_exchange)
    group.finish_sums = lambda: under_way.clear() or finish()
    with mock.patch.object(gradients, "BUCKET_BYTES", size):
        return fit(group, lambda: Deep(under_way), *arguments)


@pytest.mark.parametrize("chunk_size", [1, 4])
def test_buckets_go_out_during_the_backward_pass_and_give_the_same_sums(chunk_size, tmp_path):
    spec = {"batch_size": 4, "chunk_size": chunk_size, "epochs": 3}
    whole, bucketed = (on_ranks(2, fit_in_buckets, size, spec, tmp_path)[0] for size in (1 << 20, 48))
    assert set(whole.seen) == {0}
    assert {2, 3} <= set(bucketed.seen)  # sums under way when the pass reached the first layer
    assert largest_difference(whole.weights, bucketed.weights) == 0
    assert whole.epochs == bucketed.epochs


def test_rows_that_do_not_fit_are_gathered_ahead_by_a_thread(tmp_path, monkeypatch):
    spec, gather, threads = {"batch_size": 4, "chunk_size": 3, "epochs": 2}, TensorSource._gather, []
    near = fit(None, Line, spec, tmp_path)
    monkeypatch.setattr("paceline_trainers.engine.batches.HOST_MEMORY_SHARE", 0)
    monkeypatch.setattr(TensorSource, "_gather", lambda *each: threads.append(threading.get_ident()) or gather(*each))
    far = fit(None, Line, spec, tmp_path)
    assert far.seen == near.seen
    assert threads.count(threading.get_ident()) == 2  # the first batch's chunks


def test_each_checkpoint_keeps_its_own_weights_although_their_memory_is_reused(tmp_path):
    saved = fit(None, Line, {"batch_size": 2, "checkpoint": {"every_steps": 1}}, tmp_path).saved
    for step in (1, 4):
        alone = fit(None, Line, {"batch_size": 2}, tmp_path, stop_at=step).latest
        assert (saved[step - 1].folder / "model.safetensors").read_bytes() == (alone / "model.safetensors").read_bytes()


class Square(Line):
    def __init__(self):
        self.layer = nn.Linear(3, 3)
        self.parts = {"model": Part(self.layer)}
        self.seen = []

    def objective(self, chunk):
        return Losses(model=self.layer(chunk.x).square().mean())


def test_the_loop_never_waits_for_a_checkpoints_new_memory(tmp_path, monkeypatch):
    empty_like, loop, by_the_loop = torch.empty_like, threading.get_ident(), []

    def noting(like, **options):
        if options.get("device") == "cpu" and like.shape == (3, 3):
            by_the_loop.append(threading.get_ident() == loop)
        return empty_like(like, **options)

    monkeypatch.setattr(torch, "empty_like", noting)
    spec = {"batch_size": 2, "optimizer": {"name": "Adam"}, "checkpoint": {"every_steps": 2}}
    assert len(fit(None, Square, spec, tmp_path).saved) > 1
    assert by_the_loop == [False] * 3  # a weight and Adam's two moments


SLOW = {
    "data": (TensorSource, "fetch"),
    "compute": (Line, "objective"),
    "validation": (Line, "score"),
    "checkpoints": (Group, "gather"),
}


@pytest.mark.parametrize("phase", SLOW)
def test_time_is_put_down_to_what_took_it_over_all_attempts(phase, tmp_path, monkeypatch):
    """On a clock that moves only when that work is done."""
    original, clock = getattr(*SLOW[phase]), [0.0]

    def slowly(*arguments):
        clock[0] += 30
        return original(*arguments)

    monkeypatch.setattr(*SLOW[phase], slowly)
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, lambda: clock[0])
    spec = {"batch_size": 5, "epochs": 4, "checkpoint": {"every_epochs": 1}}
    validation = {"error": torch.ones(1)}
    before = fit(None, Line, spec, tmp_path, validation=validation, stop_at=4)
    after = fit(None, Line, spec, tmp_path, validation=validation, resume=before.latest)
    # A checkpoint cannot hold its own time. Validation has its own data.
    expected = {"data": {"data": 240, "validation": 120}, "compute": {"compute": 240}}
    expected |= {"validation": {"validation": 120}, "checkpoints": {"checkpoints": 90}}
    assert {name: each for name, each in after.last_progress.seconds.items() if each} == expected[phase]
    assert [phase in each for each in before.advice + after.advice] == [True] * (phase != "compute")
    assert after.last_progress.peak_memory_bytes["host"] > 50e6


def fit_with_a_straggler(group, *arguments):
    class Straggler(Line):
        def step(self, run):
            time.sleep(0.2 * group.rank)
            super().step(run)

    return fit(group, Straggler, *arguments)


def test_waiting_for_another_rank_is_communication(tmp_path):
    first, second = on_ranks(2, fit_with_a_straggler, {"batch_size": 4}, tmp_path)
    assert first.last_progress.seconds["communication"] > 0
    assert second.last_progress.seconds["compute"] >= 0.6
