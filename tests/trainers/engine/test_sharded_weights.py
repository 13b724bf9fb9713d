"""`shard_weights` in the engine, with small trainers that each do something which FSDP2 alone would get wrong."""

import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from paceline.spec import JobSpec, SpecError, TrainingSpec, validate
from paceline_trainers.engine import Batch, Loop, Losses, Part, Reporter, Splits, TensorSource, TrainingError
from paceline_trainers.engine.checkpoints import load_state
from paceline_trainers.engine.distributed.slices import local
from paceline_trainers.engine.distributed.units import blocks_of
from paceline_trainers.engine.optim import optimizers
from paceline_trainers.engine.train_state import TrainState
from tests.trainers.ranks import Recorder, assert_same_training, first_rank, new_folder, on_ranks
from tests.trainers.sharding import assert_all_same, sharded_runs
from tests.trainers.toys import Game, Line, points


class Gated(nn.Module):
    """It uses its input twice, and gives a view."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(7, 37), nn.Linear(7, 37), nn.Linear(37, 7)

    def forward(self, x):
        return self.down(self.gate(x).tanh() * self.up(x))[:, None][:, 0]


class Residual(Line):
    """No size divides among the ranks, and the last layer has fewer rows than there are ranks."""

    def __init__(self):
        self.net = nn.Module()
        self.net.first, self.net.last = nn.Linear(3, 7), nn.Linear(7, 1)
        self.net.blocks = nn.ModuleList(Gated() for _ in range(3))
        self.parts, self.seen = {"model": Part(self.net)}, []

    def through(self, x, chunk):
        for block in self.net.blocks:
            x = x + nn.functional.dropout(block(x).relu_(), 0.1, self.net.training)
        return x

    def errors(self, chunk):
        return (self.net.last(self.through(self.net.first(chunk.x), chunk))[:, 0] - chunk.y).square()


class Recomputed(Residual):
    """One block serves twice."""

    def through(self, x, chunk):
        for block in (*self.net.blocks, self.net.blocks[1]):
            x = x + checkpoint(block, x, use_reentrant=False)
        return x


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))
        self.offsets = nn.Embedding(5, 7, sparse=True)

    def forward(self, x, rows):
        return self.experts[int(rows[0]) % 3](x) + self.offsets(rows % 5)


class Unused(Residual):
    """Each chunk leaves other weights unused, in a block and outside one. One block is never called."""

    def __init__(self):
        super().__init__()
        self.net.routed, self.net.outside = nn.ModuleList([Routed()]), nn.Linear(7, 7)

    def through(self, x, chunk):
        x = self.net.routed[0](self.net.blocks[0](x), chunk.row)
        return self.net.blocks[2](self.net.outside(x) if chunk.row[0] % 2 else x)


class Convolving(Residual):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(7, 5, 3, padding=1), nn.BatchNorm2d(5), nn.ReLU(inplace=True), nn.Conv2d(5, 7, 2)]
        self.net.blocks = nn.Sequential(*layers).to(memory_format=torch.channels_last)

    def through(self, x, chunk):
        return self.net.blocks(x[:, :, None, None] * x.new_tensor([[1, -1], [2, 0.5]])).flatten(1)


class Pieces(Residual):
    """Its losses come in two passes, and are means over something else than rows."""

    def objective(self, chunk):
        for scale in (1, 2):
            errors = self.errors(Batch(chunk, x=scale * chunk.x))
            yield Losses(model=errors.mean(), metrics={"most": errors.max()}, denominator=1 + chunk.row.sum() % 3)


class Penalised(Residual):
    def objective(self, chunk):
        errors = self.errors(Batch(chunk, x=(x := chunk.x.clone().requires_grad_())))
        (slopes,) = torch.autograd.grad(errors.sum(), x, create_graph=True)
        return Losses(model=errors.mean() + 0.1 * slopes.square().mean())


class Joint(Residual):
    def step(self, run):
        def embed(chunk):
            return {"hidden": self.through(self.net.first(chunk.x), chunk)}

        run.update_jointly(embed, lambda whole: Losses(model=self.net.last(whole.hidden).var()), run.draw())


class Roaming(Residual):
    """It calls the model wherever it likes, and each rank as often as it likes. It also changes a weight itself."""

    def wander(self, x, turns):
        with torch.no_grad():
            for turn in range(turns):
                x = self.net.blocks[(turns + turn) % 3](x)
        return x

    def step(self, run):
        found = torch.zeros(5)
        for each in run.deal(5):
            found[each] = self.wander(torch.ones(1, 7, device=run.device), each).sum()
        scale = 1 + run.pool(found).tanh().mean().abs().item()
        run.update(lambda chunk: Losses(model=scale * self.errors(chunk).mean()), run.draw())
        self.net.first.weight.data.clamp_(-0.3, 0.3)

    def evaluate(self, batch):
        far = self.wander(self.net.first(batch.x), int(batch.row[0]) % 4).sum(1)
        return super().evaluate(batch) | {"far": far}

    def figures(self, outputs, source):
        self.wander(self.net.first.weight.T, 2)
        return {}

    def end_epoch(self, run):
        return {"reach": self.wander(self.net.first.weight.T, 3).sum().item()}


class Poisoned(Residual):
    def objective(self, chunk):
        losses = super().objective(chunk)
        return Losses(model=losses.parts["model"] * (torch.nan if self.at == 1 and 0 in chunk.row % 4 else 1))


def fit(group, spec, folder, resume=None, stop_at=None):
    """An epoch has three steps, of five, five and one chunks, and the job has four. Each last chunk is short."""
    spec = {"batch_size": 14, "chunk_size": 3, "epochs": 1.3, "clip_norm": 0.5, "optimizer": {"lr": 0.02}} | spec
    build, recorder = spec.pop("build"), Recorder(stop_at)
    splits = Splits(*(TensorSource(points(rows)) for rows in (30, 7, 2)))
    with mock.patch.object(optimizers, "BY_ROWS_FROM", spec.pop("by_rows_from", optimizers.BY_ROWS_FROM)):
        out, spec = new_folder(group, folder), validate(TrainingSpec, {"precision": "fp32"} | spec)
        Loop(build, spec, splits, out, group=group, reporter=recorder).train(resume)
    return recorder


GROUPS = [{"match": "blocks.0", "frozen": True}, {"match": "*.bias", "weight_decay": 0, "lr_scale": 2}]
SGD = {"name": "SGD", "lr": 0.05, "args": {"momentum": 0.9, "weight_decay": 0.01}}
CASES = {
    "an average, and batches of validation": {"build": Residual, "ema_decay": 0.9, "validate_every_steps": 2},
    "groups": {"build": Residual, "optimizer": {"lr": 0.3, "groups": GROUPS, "args": {"amsgrad": True}}},
    "gradient checkpointing": {"build": Recomputed, "optimizer": SGD},
    "unused weights, and a norm by rows": {"build": Unused, "by_rows_from": 1},
    "channels last": {"build": Convolving, "ema_decay": 0.9},
    "channels last, and a norm by rows": {"build": Convolving, "by_rows_from": 1, "optimizer": SGD},
    "losses in pieces": {"build": Pieces},
    "a gradient penalty in bf16": {"build": Penalised, "precision": "bf16"},
    "a joint loss": {"build": Joint},
    "calls outside an update": {"build": Roaming},
    "a skipped step": {"build": Poisoned},
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def runs(request, tmp_path_factory):
    sizes = (2, 3, 4) if os.environ.get("TEST_SHARDED") else ()
    return sharded_runs(fit, CASES, tmp_path_factory.mktemp("sharded"), sizes, device=request.param)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_sharding_the_weights_changes_no_bit(runs, case):
    whole, sharded = runs[case]
    assert_all_same(whole, sharded)
    assert whole.epochs[0]["train/skipped"] == (case == "a skipped step")
    assert "test/loss" in whole.epochs[-1]


def test_a_checkpoint_moves_between_sharded_and_unsharded_jobs(tmp_path):
    spec, moved = CASES["channels last"], None
    for ranks, shard, stop_at in ((1, False, 1), (2, True, 2), (1, True, None)):
        moved = first_rank(ranks, fit, spec | {"shard_weights": shard}, tmp_path, moved and moved.latest, stop_at)
    whole = fit(None, spec, tmp_path)
    whole.epochs = whole.epochs[1:]
    assert_same_training(moved, whole)


def test_a_norm_by_rows_is_the_norm_and_a_job_that_began_without_it_goes_on_without(tmp_path):
    spec = {"build": Residual, "epochs": 4}
    plain, by_rows = (fit(None, spec | {"by_rows_from": size}, tmp_path) for size in (10**9, 1))
    assert by_rows.epochs != plain.epochs
    assert by_rows.epochs[0]["train/grad_norm"] == pytest.approx(plain.epochs[0]["train/grad_norm"], rel=1e-5)

    began = fit(None, spec, tmp_path, stop_at=1).latest
    as_released = {key: each for key, each in load_state(began).items() if key != "norms_by_rows"}
    torch.save(as_released, began / "state.pt")
    assert_same_training(fit(None, spec | {"by_rows_from": 1}, tmp_path, began), plain)


class Large(Line):
    def __init__(self):
        self.line = nn.Sequential(nn.Linear(3, 256), nn.Linear(256, 256), nn.Linear(256, 256), nn.Linear(256, 1))
        self.parts, self.seen = {"model": Part(self.line)}, []


def shares_held(group):
    spec = TrainingSpec(shard_weights=True, ema_decay=0.9, batch_size=8, chunk_size=2)
    state = TrainState(Large, spec, Splits(TensorSource(points(8))), group, False, Reporter())
    state.step()
    stored, optimizer = state.state_dict(), state.optimizers["model"].optimizer
    kinds = [
        list(state.modules.parameters()),
        [each.grad for each in optimizer.param_groups[0]["params"]],
        [each["exp_avg"] for each in optimizer.state.values()],
        stored["averages"]["model"]["aside"],
    ]
    whole = sum(each.numel() for each in Large().line.parameters())
    return [sum(local(each).numel() for each in kind) / whole for kind in kinds]


class Casts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten._to_copy.default and result.shape == (256, 256):
            self.made.append(StorageWeakRef(result.untyped_storage()))
        return result


class Counting(Large):
    def objective(self, chunk):
        with Casts() as casts:
            losses = super().objective(chunk)
        self.kept = [not each.expired() for each in casts.made]
        return losses


def casts_kept(group, shard):
    spec = TrainingSpec(shard_weights=shard, precision="bf16", batch_size=4, chunk_size=2)
    state = TrainState(Counting, spec, Splits(TensorSource(points(8))), group, False, Reporter())
    state.step()
    return state.trainer.kept


@pytest.mark.parametrize("shard", [False, True])
def test_only_an_unsharded_job_keeps_its_weights_in_bf16_for_the_backward_pass(shard):
    assert on_ranks(2, casts_kept, shard) == [[not shard] * 2] * 2


class Dropping(Residual):
    def through(self, x, chunk):
        return self.net.blocks[int(chunk.row[0]) % 3](x)


class Decaying(Residual):
    def errors(self, chunk):
        return super().errors(chunk) + (chunk.x @ self.net.blocks[0].up.weight[:3]).sum()


class Remembering(Residual):
    def __init__(self):
        super().__init__()
        self.kept = self.net.last.bias

    def errors(self, chunk):
        return super().errors(chunk) + self.kept.square().sum()


class Scaled(Residual):
    def __init__(self):
        super().__init__()
        self.net.scale = nn.Parameter(torch.tensor(1.0))


class JointBlock(Residual):
    def step(self, run):
        def objective(whole):
            return Losses(model=self.net.blocks[0](whole.hidden).var())

        run.update_jointly(lambda chunk: {"hidden": self.net.first(chunk.x)}, objective, run.draw())


FAULTS = {
    Dropping: "two chunks of a batch went through different layers",
    Decaying: "the trainer used a weight of which each rank has only a slice",
    Remembering: "the trainer used a weight of which each rank has only a slice",
    Scaled: '"scale" is a scalar',
    JointBlock: "the objective of `update_jointly` calls a sharded layer",
    Game: "needs a trainer of one part, and this has 2",
}


def shares_and_faults(group, folder):
    faults = []
    for build in FAULTS:
        with pytest.raises(TrainingError) as raised:
            fit(group, {"build": build, "shard_weights": True, "best": {"metric": "train/loss"}}, folder)
        faults.append(str(raised.value))
    return shares_held(group), faults


def test_each_of_four_ranks_holds_a_quarter_and_all_refuse_what_would_go_wrong(tmp_path):
    for shares, faults in on_ranks(4, shares_and_faults, tmp_path):
        assert shares == pytest.approx([0.25] * 4, abs=0.005)
        for fault, expected in zip(faults, FAULTS.values(), strict=True):
            assert fault.startswith(f"shard_weights: {expected}")


class Dying(Residual):
    def through(self, x, chunk):
        if self.at == 1 and self.rank == 1:
            raise ValueError("the rank ends here")
        return super().through(x, chunk)


def fit_until_a_rank_dies(group, folder):
    Dying.rank = group.rank
    spec = TrainingSpec(shard_weights=True, batch_size=4, chunk_size=2)
    state = TrainState(Dying, spec, Splits(TensorSource(points(8))), group, False, Reporter())
    state.step()
    state.step()


def test_a_rank_that_ends_within_a_gather_is_a_lost_peer(tmp_path):
    assert [each["error"] for each in on_ranks(2, fit_until_a_rank_dies, tmp_path)] == ["PeerLostError", "ValueError"]


def test_the_blocks_are_the_outermost_members_of_lists_that_share_no_weight():
    model, tied = Unused().net, nn.Linear(3, 7)
    tied.weight = model.first.weight
    model.more = nn.Sequential(tied, nn.LayerNorm(7), nn.Sequential(inner := nn.Linear(7, 7), nn.ReLU()))
    assert blocks_of(model) == [*model.blocks, model.routed[0], inner]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (
            {"trainer": {"kind": "gan"}},
            "shard_weights: works with the kinds supervised, language_model, custom, and not",
        ),
        ({"optimizer": "Adafactor"}, "shard_weights: works with Adam, AdamW, SGD, and not with Adafactor"),
        ({"compile": True}, "compile: cannot be true with shard_weights"),
        (
            {"trainer": {"kind": "custom", "factory": "a:B"}, "code": "a", "parts": {"one": {}, "two": {}}},
            "shard_weights: needs a trainer of one part",
        ),
    ],
)
def test_what_cannot_be_sharded_is_refused_at_submit(more, message):
    with pytest.raises(SpecError, match=message):
        validate(JobSpec, {"trainer": {"kind": "supervised"}, "data": "builtin:digits", "shard_weights": True} | more)
