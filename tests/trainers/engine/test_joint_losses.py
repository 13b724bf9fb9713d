"""Each loss over the whole batch, through the engine, against its plain formula in one process."""

import resource
from itertools import permutations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions, nn
from torch.nn import functional

from paceline.spec import JobSpec, TrainingSpec
from paceline.spec.decisions import Deciding
from paceline_trainers import Batch, Losses, Part, Trainer
from paceline_trainers.data.description import Description
from paceline_trainers.data.own import OwnInputs
from paceline_trainers.engine import Group, Reporter, Splits, TensorSource
from paceline_trainers.engine.train_state import TrainState
from paceline_trainers.families import FAMILIES
from paceline_trainers.families.representation import multiview, pair_losses
from paceline_trainers.resolving import resolve
from tests.trainers.ranks import on_ranks

ROWS = 24
FIRST, SECOND = 2 * torch.randn(2, ROWS, 5, generator=torch.Generator().manual_seed(0))
TRAINERS = {
    "simclr": {"kind": "contrastive", "temperature": 0.3},
    "moco": {"kind": "contrastive", "temperature": 0.3, "queue_size": 30},
    "byol": {"kind": "contrastive"},
    "simsiam": {"kind": "contrastive", "regulariser": {"variance": 2, "covariance": 3}},
    "barlow": {"kind": "contrastive", "projection": 6, "off_diagonal": 0.1},
    "mib": {"kind": "multiview", "width": 3, "beta": 0.5, "beta_start": 0.5},
    "infomax": {"kind": "multiview", "width": 3},
    "dvib": {"kind": "multiview", "width": 3, "beta": 0.5, "beta_start": 0.5, "information_weight": 2},
}


def state_of(group, method, chunk_size, first=FIRST, second=SECOND, hidden=16):
    """The data's two views are used as they are."""
    trainer = TRAINERS[method] | {"method": method, "network": {"hidden": [hidden]}, "augment": {}}
    job = {"trainer": trainer, "data": "none", "batch_size": len(first), "chunk_size": chunk_size, "precision": "fp32"}
    spec, inputs = JobSpec(**job, optimizer={"name": "SGD", "lr": 1e-9}), OwnInputs(network_shape=(5,))
    data = Description(inputs=inputs, second=inputs, train_rows=len(first))
    resolve(job := Deciding(spec), data, group.device)
    spec = job.spec
    splits = Splits(TensorSource({"inputs": first, "second": second}))
    return TrainState(lambda: FAMILIES[spec.kind].build(spec.trainer, data), spec, splits, group, False, Reporter())


def through_the_engine(group, method, chunk_size):
    multiview.randn_like = lambda mean: torch.full_like(mean, 0.5)  # this is a process of its own
    state = state_of(group, method, chunk_size)
    state.step()
    values = state.accumulator.epoch_values(state.rates)
    return {
        name: (values[f"{state.accumulator.prefixes[name]}loss"], [each.grad.cpu().numpy() for each in part.parameters])
        for name, part in state.optimizers.items()
    }


def contrastive(method, trainer):
    model, cosine = trainer.model, functional.cosine_similarity
    embeddings = [model["encoder"](view) for view in (FIRST, SECOND)]
    one, other = map(model["projector"], embeddings)
    if method == "simclr":
        both = torch.cat([one, other])
        scores = (cosine(both[:, None], both[None], 2) / 0.3).fill_diagonal_(-1e9)
        return functional.cross_entropy(scores, torch.arange(2 * ROWS).roll(ROWS))
    if method == "barlow":
        one, other = ((each - each.mean(0)) / (each.var(0, correction=0) + 1e-5).sqrt() for each in (one, other))
        return ((one.T @ other / ROWS - torch.eye(6)).square() * torch.full((6, 6), 0.1).fill_diagonal_(1)).sum()
    total = 0
    for ours, theirs in ((one, other.detach()), (other, one.detach())):  # at first, a target equals the model
        if method == "moco":
            scores = torch.cat([cosine(ours, theirs)[:, None], cosine(ours[:, None], trainer.queue.points, 2)], 1)
            total += functional.cross_entropy(scores / 0.3, torch.zeros(ROWS, dtype=torch.long)) / 2
        else:
            total += (1 - cosine(model["predictor"](ours), theirs)).mean()
    for each in embeddings if method == "simsiam" else ():
        variance = (1 - (each.var(0) + 1e-4).sqrt()).clamp(min=0).mean()
        total += (2 * variance + 3 * (each.T.cov().square() * (1 - torch.eye(16))).sum() / 16) / 2
    return total


def multi_view(method, trainer):
    def posterior(name, rows, centre=0):
        mean, log_spread = trainer.encoders[name](rows).chunk(2, 1)
        return distributions.Normal(mean + centre, (log_spread - 2).exp())

    def kl(one, other):
        return distributions.kl_divergence(one, other).sum(1).mean()

    def code(normal):
        return normal.mean + 0.5 * normal.stddev

    one, other = posterior("first", FIRST), posterior("second", SECOND)
    left, right = trainer.critic["first"](code(one)), trainer.critic["second"](code(other))
    shuffled = torch.stack([left[i] @ right[j] for i, j in permutations(range(ROWS), 2)])
    information = (left * right).sum(1).sigmoid().log().mean() + (1 - shuffled.sigmoid()).log().mean()
    if method != "dvib":
        beta = 0.5 if method == "mib" else 0
        return {"encoder": beta * (kl(one, other) + kl(other, one)) / 2 - information, "critic": -information}
    nll = kls = 0
    for name, rows, partner, centre in (("first", FIRST, other, 1), ("second", SECOND, one, 2)):
        private, guess = posterior(f"private_{name}", rows, centre), trainer.decoders[f"shared_{name}"](code(partner))
        better = guess.detach() + trainer.decoders[f"private_{name}"](code(private))
        nll += ((rows - guess).square() + (rows - better).square()).sum(1).mean() / 2
        kls += kl(private, distributions.Normal(centre, 1))
    return {"encoder": nll - 2 * information + 0.5 * kls, "critic": -information, "decoder": nll}


@pytest.mark.parametrize("method", TRAINERS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_ranks_and_chunks_give_the_plain_formulas_loss_and_gradient(method, device):
    trainer = state_of(Group(), method, ROWS).trainer
    expected = multi_view(method, trainer) if "critic" in trainer.parts else {"model": contrastive(method, trainer)}
    # One chunk, four, two on each of two ranks, and one on each of two.
    for ranks, chunk_size in ((1, 24), (1, 6), (2, 6), (2, 14)):
        found = on_ranks(ranks, through_the_engine, method, chunk_size, device=device)[-1]
        assert set(found) == set(expected)
        for part, (loss, gradients) in found.items():
            wanted = torch.autograd.grad(expected[part], [*trainer.parts[part].module.parameters()], retain_graph=True)
            assert loss == pytest.approx(expected[part].item(), abs=1e-5)
            largest = max(each.abs().max() for each in wanted)
            assert largest > 1e-3
            # The formula runs on the CPU, from which a GPU differs in a large gradient's last digit.
            allowed = 1e-5 if device == "cpu" else max(1e-5, 1e-6 * largest)
            assert max(np.abs(a - b.numpy()).max() for a, b in zip(gradients, wanted, strict=True)) < allowed


@settings(max_examples=15)
@given(rows=st.integers(2, 12), most=st.integers(1, 100))
def test_scoring_pairs_block_by_block_changes_nothing(rows, most):
    def results():
        one, other = FIRST[:rows].clone().requires_grad_(), SECOND[:rows]
        losses = pair_losses.nt_xent(one, other, 0.5), pair_losses.jensen_shannon(one, other)
        losses += (pair_losses.info_nce(one, other, SECOND[rows:], 0.5),)
        return [(loss, torch.autograd.grad(loss, one)[0]) for loss in losses]

    whole = results()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pair_losses, "MOST_SCORES", most)
        torch.testing.assert_close(results(), whole)


class Noisy(Trainer):
    """Its loss could be taken row by row, so `update` says what `update_jointly` must give."""

    def __init__(self, jointly):
        self.network = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))
        self.parts, self.jointly = {"model": Part(self.network)}, jointly

    def step(self, run):
        def embed(chunk):
            return Batch(outputs=self.network(chunk.inputs))

        def objective(rows):
            return Losses(model=rows.outputs.square().mean())

        if self.jointly:
            run.update_jointly(embed, objective, run.draw())
        else:
            run.update(lambda chunk: objective(embed(chunk)), run.draw())


def test_a_replayed_chunk_meets_the_same_dropout_and_moves_running_statistics_once():
    def trained(jointly):
        spec, splits = TrainingSpec(chunk_size=7, optimizer={"name": "SGD"}), Splits(TensorSource({"inputs": FIRST}))
        state = TrainState(lambda: Noisy(jointly), spec, splits, Group(), False, Reporter())
        state.step()
        return state.modules.state_dict(), [each.grad for each in state.modules.parameters()]

    torch.testing.assert_close(trained(True), trained(False))


def peak_megabytes(group, rows, chunk_size):
    views = torch.randn(2, rows, 5)
    state = state_of(group, "infomax", chunk_size, *views, hidden=20_000)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    state.step()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


def test_peak_memory_follows_the_chunk_and_not_the_batch():
    """A row's activations take 80 kB, and so those of 2,048 rows take 164 MB."""
    small, many, whole = (on_ranks(1, peak_megabytes, *sizes)[0] for sizes in ((128, 128), (2048, 128), (2048, 2048)))
    assert many < small + 164 < whole
