"""Schedules and parameter groups, against torch's own schedulers and closed forms."""

import inspect
import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

from paceline.spec import TrainingSpec, validate
from paceline.spec.training.schedules import TORCH_SCHEDULES
from paceline_trainers.engine import Losses, Part, Trainer, TrainingError
from paceline_trainers.engine.optim.schedules import Schedule
from tests.trainers.ranks import on_ranks
from tests.trainers.toys import Game, fit

PEAK, EPOCHS, STEPS_AN_EPOCH = 0.1, 7, 6
STEPS = EPOCHS * STEPS_AN_EPOCH


class Slope(Trainer):
    """Every gradient is 1, so plain SGD lowers each weight by its rate."""

    best = None

    def __init__(self):
        self.weights = nn.ModuleDict({name: nn.ParameterDict({"w": torch.ones(())}) for name in ("a", "ab", "c")})
        self.parts = {"model": Part(self.weights)}

    def step(self, run):
        run.update(lambda _: Losses(model=sum(self.weights.parameters())), run.draw())


def blank():
    return torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=PEAK)


def torchs(name, steps=STEPS, every=1, **arguments):
    """The rate of each step, from one of torch's schedulers that is stepped every so many."""
    scheduler, rates = getattr(lr_scheduler, name)(blank(), **arguments), []
    for step in range(steps):
        if step and step % every == 0:
            with warnings.catch_warnings(action="ignore"):
                scheduler.step()
        rates.append(scheduler.get_last_lr()[0])
    return rates


def ramp(steps):
    return [PEAK * (step + 1) / steps for step in range(steps)]


def of_torch(name, **args):
    return {"kind": "torch", "name": name, "args": args}, torchs(name, every=STEPS_AN_EPOCH, **args)


CASES = {
    "constant": ({"kind": "constant", "warmup_epochs": 1.5}, ramp(9) + [PEAK] * 33),
    "cosine": ({"warmup_steps": 5}, ramp(5) + torchs("CosineAnnealingLR", 37, T_max=37, eta_min=PEAK / 50)),
    "cosine in cycles": ({"cycles": 3}, torchs("CosineAnnealingWarmRestarts", T_0=6, T_mult=2, eta_min=PEAK / 50)),
    "linear": ("linear", torchs("LinearLR", start_factor=1, end_factor=0, total_iters=STEPS)),
    "linear in cycles after a warm-up": (
        {"kind": "linear", "floor": 0.5, "cycles": 2, "cycle_multiplier": 2.5, "warmup_fraction": 1 / 3},
        ramp(14) + [PEAK * (1 - 0.5 * step / length) for length in (8, 20) for step in range(length)],
    ),
    "exponential": ({"kind": "exponential", "floor": 0.9**STEPS}, torchs("ExponentialLR", gamma=0.9)),
    "triangle": (
        {"kind": "triangle", "cycles": 3, "cycle_multiplier": 1, "peak_fraction": 4 / 14},
        torchs("CyclicLR", base_lr=PEAK / 50, max_lr=PEAK, step_size_up=4, step_size_down=10, cycle_momentum=False),
    ),
    "step": ("step", torchs("StepLR", step_size=14, gamma=0.1)),
    "step by a fraction of an epoch": (
        {"kind": "step", "every_epochs": 1.5, "factor": 0.5},
        torchs("StepLR", step_size=9, gamma=0.5),
    ),
    "step at epochs": ({"kind": "step", "at_epochs": [2, 5.5]}, torchs("MultiStepLR", milestones=[12, 33])),
    "torch StepLR": of_torch("StepLR", step_size=2, gamma=0.5),
    "torch CosineAnnealingLR": of_torch("CosineAnnealingLR", T_max=5),
    "torch in cycles": (
        of_torch("ExponentialLR", gamma=0.5)[0] | {"cycles": 2, "cycle_multiplier": 1},
        2 * torchs("ExponentialLR", 21, STEPS_AN_EPOCH, gamma=0.5),
    ),
}


def interrupted(group, spec, folder):
    """Stopped in mid-epoch, and resumed."""
    before = fit(group, Slope, spec, folder, 24, stop_at=17)
    group.broadcast(torch.zeros(1))  # until rank 0 has written its checkpoint
    return before, fit(group, Slope, spec, folder, 24, resume=next(folder.glob("*/step-17")))


@pytest.mark.parametrize(("schedule", "expected"), CASES.values(), ids=CASES)
def test_each_step_has_the_expected_rate_with_accumulation_on_two_ranks_and_across_a_resume(
    schedule, expected, tmp_path
):
    spec = {"schedule": schedule, "epochs": EPOCHS, "batch_size": 4, "chunk_size": 1}
    before, after = on_ranks(2, interrupted, spec, tmp_path)[0]
    for recorder in (after, fit(None, Slope, spec | {"chunk_size": 4}, tmp_path, 24)):
        assert recorder.figures["curves"].values["train/lr"] == pytest.approx(expected)
        assert recorder.weights["model.a.w"].item() == pytest.approx(1 - sum(expected), abs=1e-5)
    assert before.weights["model.a.w"].item() == pytest.approx(1 - sum(expected[:17]), abs=1e-5)


def test_a_scheduler_of_torch_also_cycles_the_momentum(tmp_path):
    arguments = {"max_lr": 0.05, "total_steps": 6}
    spec = {"schedule": {"kind": "torch", "name": "onecyclelr", "args": arguments}, "epochs": 6}
    weight = nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight], lr=1)
    scheduler = lr_scheduler.OneCycleLR(optimizer, **arguments)
    for _ in range(6):
        weight.grad = torch.ones(())
        optimizer.step()
        scheduler.step()
    assert fit(None, Slope, spec, tmp_path).weights["model.a.w"].item() == pytest.approx(weight.item())

    with pytest.raises(TrainingError, match="OneCycleLR, stepped once an epoch, fails"):
        fit(None, type("Unstepped", (Slope,), {"step": None}), spec | {"epochs": 9}, tmp_path)


def test_the_spec_knows_the_arguments_of_torchs_schedulers():
    need_functions = {"LambdaLR", "MultiplicativeLR", "SequentialLR", "ChainedScheduler", "LRScheduler"}
    assert set(lr_scheduler.__all__) - need_functions == {*TORCH_SCHEDULES, "ReduceLROnPlateau"}
    not_offered = {"optimizer", "last_epoch", "scale_fn", "scale_mode", "epochs", "steps_per_epoch"}
    for name, (required, optional) in TORCH_SCHEDULES.items():
        assert {*required, *optional} == set(inspect.signature(getattr(lr_scheduler, name)).parameters) - not_offered


@given(
    st.sampled_from(["constant", "cosine", "linear", "exponential", "triangle", "step"]),
    st.integers(1, 120),
    st.integers(0, 130),
    st.integers(1, 100),
    st.floats(1e-3, 100),
)
def test_any_cycles_in_any_length_give_every_step_a_rate_up_to_the_peak(kind, steps, warmup, cycles, multiplier):
    options = {"kind": kind, "warmup_steps": warmup, "cycles": cycles, "cycle_multiplier": multiplier}
    schedule = Schedule(validate(TrainingSpec, {"schedule": options}).schedule, 7, steps, blank)
    assert all(0 <= schedule.at(step)[0]["lr"] <= PEAK * (1 + 1e-12) for step in range(steps))


def with_groups(*groups, **optimizer):
    return {"optimizer": {"name": "SGD", "lr": PEAK, "groups": list(groups), **optimizer}}


def test_groups_have_their_own_rates_and_decay_and_follow_the_schedule(tmp_path):
    groups = with_groups({"match": "a", "lr": 0.4}, {"match": "model.a*", "lr_scale": 2, "weight_decay": 0.5})
    recorder = fit(None, Slope, groups | {"schedule": {"kind": "constant", "warmup_steps": 2}}, tmp_path)
    assert {key: each.item() for key, each in recorder.weights.items()} == pytest.approx(
        {"model.a.w": 1 - 0.2, "model.ab.w": 1 - 0.1 * (1 + 0.5), "model.c.w": 1 - 0.05}
    )
    rates = {name: value for name, value in recorder.epochs[0].items() if name.endswith("lr")}
    assert rates == pytest.approx({"train/lr": 0.05, "train/group_0/lr": 0.2, "train/group_1/lr": 0.1})


def test_a_frozen_group_neither_moves_nor_decays_nor_counts_in_the_norm(tmp_path):
    spec = with_groups("c", {"match": "*", "frozen": True}, name="AdamW", args={"weight_decay": 0.5})
    recorder = fit(None, Slope, spec | {"epochs": 3}, tmp_path)
    assert recorder.weights["model.a.w"] == recorder.weights["model.ab.w"] == 1 > recorder.weights["model.c.w"]
    assert recorder.epochs[0]["train/grad_norm"] == 1
    assert "1 parameters train, and 2 are frozen." in recorder.events


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (["ab.v"], r'groups.0.match: no parameter matches "ab.v"; did you mean "ab.w"\? Choose from: a.w, ab.w, c.w'),
        (["*", "c"], 'groups.1.match: all that "c" matches belongs to earlier groups'),
        ([{"match": "*", "frozen": True}], 'the part "model" has no parameter that is not frozen'),
    ],
)
def test_a_group_that_cannot_work_fails_before_the_first_step(groups, message, tmp_path):
    with pytest.raises(TrainingError, match=message):
        fit(None, type("Unstepped", (Slope,), {"step": None}), with_groups(*groups), tmp_path)


def test_each_part_has_its_own_schedule_and_a_shared_group_need_match_in_only_one(tmp_path):
    spec = with_groups({"match": "judge.3", "lr": 0.01}) | {"epochs": 4, "parts": {"maker": {"schedule": "linear"}}}
    values = fit(None, Game, spec, tmp_path).figures["curves"].values
    assert values["train/maker/lr"] == pytest.approx([0.1, 0.075, 0.05, 0.025])
    assert values["train/judge/lr"] == pytest.approx([0.1] * 4)
    assert math.isclose(values["train/judge/group_0/lr"][0], 0.01)
