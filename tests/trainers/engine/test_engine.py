"""The loop with one part, against arithmetic done apart from it."""

import math

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from paceline.formats.checkpoint import read_manifest
from paceline_trainers.engine import Losses, Part, TrainingError
from paceline_trainers.engine.randomness import BatchSampler
from tests.trainers.ranks import on_ranks
from tests.trainers.toys import Line, fit, points


def first_gradient(rows, weights=None):
    """Of the (weighted) mean squared error, at zero."""
    data = points(rows)
    weights = torch.ones(rows) if weights is None else weights
    return -2 * (weights * data["y"]) @ data["x"] / weights.sum()


def weight(recorder):
    return recorder.weights["model.weight"][0]


@pytest.mark.parametrize(("ranks", "batch_size"), [(1, 1), (1, 2), (1, 128), (2, 2), (2, 3), (3, 1), (3, 4), (3, 128)])
def test_validation_is_the_mean_of_the_rows_and_not_of_the_chunks(ranks, batch_size, tmp_path):
    validation = {"error": torch.tensor([0.0, 0, 0, 0, 10])}
    spec = {"batch_size": batch_size, "resources": {"devices": ranks}}
    for recorder in on_ranks(ranks, fit, Line, spec, tmp_path, 4, validation):
        assert recorder.epochs[0]["val/loss"] == 2.0


@pytest.mark.parametrize(("ranks", "rows", "chunk_size"), [(1, 10, 4), (2, 10, 4), (3, 10, 9), (3, 2, 1), (2, 1, 5)])
def test_short_chunks_and_idle_ranks_give_the_gradient_of_the_whole_batch(ranks, rows, chunk_size, tmp_path):
    recorder = on_ranks(ranks, fit, Line, {"batch_size": 16, "chunk_size": chunk_size}, tmp_path, rows)[0]
    torch.testing.assert_close(weight(recorder), -0.1 * first_gradient(rows))
    assert recorder.epochs[0]["train/loss"] == pytest.approx(points(rows)["y"].square().mean().item())


class Weighted(Line):
    def objective(self, chunk):
        weights = (chunk.row % 3).float()  # some chunks weigh nothing
        return Losses(
            model=(weights * self.errors(chunk)).sum() / weights.sum().clamp(min=1), denominator=weights.sum()
        )


@pytest.mark.parametrize(("ranks", "chunk_size"), [(1, 1), (2, 3), (3, 10)])
def test_a_loss_with_its_own_denominator_is_the_weighted_mean_of_the_whole_batch(ranks, chunk_size, tmp_path):
    recorder = on_ranks(ranks, fit, Weighted, {"chunk_size": chunk_size}, tmp_path)[0]
    weights = (torch.arange(10) % 3).float()
    torch.testing.assert_close(weight(recorder), -0.1 * first_gradient(10, weights))
    expected = (weights * points(10)["y"].square()).sum() / weights.sum()
    assert recorder.epochs[0]["train/loss"] == pytest.approx(expected.item())


class InPieces(Line):
    def objective(self, chunk):
        for share in (0.25, 0.75):
            yield Losses(model=share * self.errors(chunk).mean())


def test_an_objective_that_yields_has_its_pieces_added_up(tmp_path):
    torch.testing.assert_close(weight(fit(None, InPieces, {"chunk_size": 4}, tmp_path)), -0.1 * first_gradient(10))


def test_a_gradient_is_clipped_by_the_norm_of_the_whole_batch(tmp_path):
    recorder = fit(None, Line, {"chunk_size": 3, "clip_norm": 0.5}, tmp_path)
    gradient = first_gradient(10)
    torch.testing.assert_close(weight(recorder), -0.1 * 0.5 * gradient / gradient.norm())
    assert recorder.epochs[0]["train/grad_norm"] == pytest.approx(gradient.norm().item())


def test_an_update_above_skip_norm_is_skipped_and_counted(tmp_path):
    recorder = fit(None, Line, {"skip_norm": 0.5}, tmp_path)
    assert not weight(recorder).any()
    assert recorder.epochs[0]["train/skipped"] == 1


def test_every_row_counts_once_an_epoch_with_a_last_batch_of_one(tmp_path):
    seen = fit(None, Line, {"batch_size": 3, "chunk_size": 2, "epochs": 2}, tmp_path).seen
    epochs = [[row for step, rows, _ in seen if step // 4 == epoch for row in rows] for epoch in (0, 1)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert epochs[0] != epochs[1]


def test_two_ranks_see_the_rows_and_the_noise_of_one_and_no_two_chunks_share_noise(tmp_path):
    spec = {"batch_size": 5, "chunk_size": 2, "epochs": 2}
    alone = fit(None, Line, spec, tmp_path)
    first, second = on_ranks(2, fit, Line, spec, tmp_path)
    assert sorted(first.seen + second.seen) == sorted(alone.seen)
    assert len({noise for *_, noise in alone.seen}) == len(alone.seen) == 12
    assert (first.live["0.weight"] == second.live["0.weight"]).all()


def test_a_resume_in_mid_epoch_repeats_and_skips_no_row(tmp_path):
    spec = {"batch_size": 3, "epochs": 2, "schedule": {"kind": "cosine", "warmup_steps": 2}}
    whole = fit(None, Line, spec, tmp_path)
    before = fit(None, Line, spec, tmp_path, stop_at=6)
    after = fit(None, Line, spec, tmp_path, resume=before.latest)
    assert before.saved[-1].step == 6
    assert before.seen + after.seen == whole.seen
    assert before.epochs + after.epochs == whole.epochs


def test_a_stop_asked_of_one_rank_stops_all_at_the_same_step(tmp_path):
    first, second = on_ranks(2, stop_on_rank_one, tmp_path)
    assert first.saved[-1].step == 3
    assert first.seen[-1][0] == second.seen[-1][0] == 2


def stop_on_rank_one(group, folder):
    return fit(group, Line, {"batch_size": 2, "chunk_size": 1}, folder, stop_at=3 if group.rank else None)


class Scripted(Line):
    """Its validation loss is 3, 1, 2, 4."""

    def score(self, outputs):
        return {"loss": [3.0, 1.0, 2.0, 4.0][self.at]}


def test_a_best_epoch_from_before_a_resume_is_still_the_best(tmp_path):
    before = fit(None, Scripted, {"epochs": 4}, tmp_path, validation=points(2), stop_at=2)
    after = fit(None, Scripted, {"epochs": 4}, tmp_path, validation=points(2), resume=before.latest)
    assert [(each.step, each.improved) for each in before.saved + after.saved] == [(1, True), (2, True), (4, False)]


def test_the_spec_can_choose_the_best_by_a_maximum(tmp_path):
    spec = {"epochs": 4, "best": {"metric": "val/loss", "mode": "max"}}
    assert [each.step for each in fit(None, Scripted, spec, tmp_path, validation=points(2)).saved] == [1, 4]


def test_a_fractional_epoch_is_scored_and_can_be_finished_later(tmp_path):
    short = fit(None, Line, {"batch_size": 2, "epochs": 1.4}, tmp_path)
    assert [(each["epoch"], each["step"]) for each in short.epochs] == [(1, 5), (2, 7)]
    longer = fit(None, Line, {"batch_size": 2, "epochs": 2}, tmp_path, resume=short.latest)
    assert longer.epochs == fit(None, Line, {"batch_size": 2, "epochs": 2}, tmp_path).epochs[1:]


@pytest.mark.parametrize(
    ("policy", "steps"),
    [({"every_steps": 7}, [7, 14, 20]), ({"every_epochs": 2}, [10, 20]), ({"every_seconds": 1e-9}, [*range(1, 21)])],
)
def test_checkpoints_come_as_the_policy_says(policy, steps, tmp_path):
    unscored = type("Unscored", (Line,), {"best": None})
    recorder = fit(None, unscored, {"batch_size": 2, "epochs": 4, "checkpoint": policy}, tmp_path)
    assert [each.step for each in recorder.saved] == steps


class Poisoned(Line):
    """NaN in the second chunk, which two ranks deal to rank 1."""

    steps = range(2, 1000)

    def step(self, run):
        self.at, batch = run.step, run.draw()
        self.bad_row = batch.indices[-1].item()
        run.update(self.objective, batch)

    def objective(self, chunk):
        poisoned = self.at in self.steps and self.bad_row in chunk.row.tolist()
        return Losses(model=self.errors(chunk).mean() * (math.nan if poisoned else 1))


class PoisonedOnce(Poisoned):
    steps = (2,)


@pytest.mark.parametrize(("rows", "epochs", "step"), [(100, 1, 22), (4, 5, 4), (10, 1, 5)])
def test_nan_on_one_rank_fails_all_together_and_names_the_step(rows, epochs, step, tmp_path):
    first, second = on_ranks(2, fit, Poisoned, {"batch_size": 2, "chunk_size": 1, "epochs": epochs}, tmp_path, rows)
    assert first == second
    assert first["error"] == "diverged"
    assert f"at step {step}," in first["message"]


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "RMSprop"])
def test_one_nan_is_skipped_on_all_ranks_and_counted(optimizer, tmp_path):
    spec = {"batch_size": 2, "chunk_size": 1, "optimizer": optimizer}
    first, second = on_ranks(2, fit, PoisonedOnce, spec, tmp_path)
    assert first.epochs[0]["train/skipped"] == second.epochs[0]["train/skipped"] == 1
    assert weight(first).isfinite().all()


def test_weights_that_overflow_in_the_last_step_are_never_saved(tmp_path):
    with pytest.raises(TrainingError, match="weights are not finite"):
        fit(None, Line, {"optimizer": {"name": "AdamW", "lr": 1e30, "args": {"weight_decay": 1e30}}}, tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))


def drift(group, folder):
    class Drifting(Line):
        def end_epoch(self, run):
            self.line.weight.data[0, 0] += 1e-6 * group.rank

    return fit(group, Drifting, {}, folder)


def test_ranks_whose_weights_differ_fail_loudly(tmp_path):
    expected = {"error": "internal", "message": "at step 1 the ranks hold different weights"}
    assert on_ranks(2, drift, tmp_path) == [expected, expected]


class Normalised(Line):
    def __init__(self):
        super().__init__()
        self.line = nn.Sequential(nn.BatchNorm1d(3), self.line)
        self.parts = {"model": Part(self.line)}


def test_all_ranks_validate_with_the_buffers_of_rank_zero(tmp_path):
    first, second = on_ranks(2, fit, Normalised, {"chunk_size": 5}, tmp_path, 10, points(7))
    assert (first.live["0.0.running_mean"] == second.live["0.0.running_mean"]).all()
    assert first.weights["model.0.num_batches_tracked"].dtype == torch.int64


class TiedAndCompiled(Line):
    def __init__(self):
        super().__init__()
        first, second = nn.Linear(3, 3), nn.Linear(3, 3)
        second.weight = first.weight
        self.line = torch.compile(nn.Sequential(first, second, nn.Linear(3, 1)), backend="eager")
        self.parts = {"model": Part(self.line)}


def test_a_compiled_model_with_tied_weights_saves_plain_keys_and_resumes(tmp_path):
    spec = {"batch_size": 5, "epochs": 2}
    whole = fit(None, TiedAndCompiled, spec, tmp_path)
    before = fit(None, TiedAndCompiled, spec, tmp_path, stop_at=1)
    after = fit(None, TiedAndCompiled, spec, tmp_path, resume=before.latest)
    assert set(whole.weights) == {f"model.{layer}.{name}" for layer in range(3) for name in ("weight", "bias")}
    torch.testing.assert_close(after.weights, whole.weights, rtol=0, atol=0)
    assert torch.equal(after.weights["model.0.weight"], after.weights["model.1.weight"])


class Watchful(Line):
    def objective(self, chunk):
        self.seen.append(self.line(chunk.x).dtype)
        return Losses(model=self.errors(chunk).mean())


def test_bf16_computes_in_bf16_and_keeps_the_weights_in_fp32(tmp_path):
    recorder = fit(None, Watchful, {"precision": "bf16"}, tmp_path)
    assert recorder.seen == [torch.bfloat16]
    torch.testing.assert_close(weight(recorder), -0.1 * first_gradient(10), rtol=0.02, atol=0.002)


def test_a_checkpoint_opens_with_plain_torch_and_names_its_step(tmp_path):
    folder = fit(None, Line, {"batch_size": 4, "optimizer": "AdamW"}, tmp_path).latest
    assert torch.load(folder / "state.pt", weights_only=True)["step"] == read_manifest(folder).step == 3
    assert safetensors.torch.load_file(folder / "model.safetensors")["model.weight"].dtype == torch.float32


@given(st.integers(0, 2**63 - 1), st.integers(1, 200), st.integers(1, 64), st.integers(0, 3))
def test_any_pass_over_the_data_is_a_permutation_whatever_was_drawn_before(seed, rows, batch_size, number):
    order = BatchSampler(seed, rows, batch_size)
    draws = range(number * order.batches_per_pass, (number + 1) * order.batches_per_pass)
    forwards = [order.batch(draw).tolist() for draw in draws]
    order.batch(10_000)
    assert [order.batch(draw).tolist() for draw in reversed(draws)] == forwards[::-1]
    assert sorted(row for batch in forwards for row in batch) == list(range(rows))
