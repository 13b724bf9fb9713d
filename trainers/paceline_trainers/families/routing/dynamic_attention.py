"""The dynamic attention model, trained against the greedy tours of its best earlier self."""

import copy
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

import torch
from scipy.special import stdtr
from torch import Tensor, nn

from paceline.spec.families.routing import RoutingSpec
from paceline_trainers.engine import Batch, Losses, Rows, Run
from paceline_trainers.families.routing.instances import draw_instances
from paceline_trainers.families.routing.networks import AttentionPolicy
from paceline_trainers.families.routing.rollouts import roll_out
from paceline_trainers.families.routing.trainer import Routing


def p_value(candidate: Sequence[float], incumbent: Sequence[float]) -> float:
    """Of a one-sided paired t-test that the candidate's costs are lower. Exact sums make it alike on all ranks."""
    differences = [ours - theirs for ours, theirs in zip(candidate, incumbent, strict=True)]
    mean, error = statistics.fmean(differences), statistics.stdev(differences) / math.sqrt(len(differences))
    return float(stdtr(len(differences) - 1, mean / error)) if error else float(mean >= 0)


class Baseline(nn.Module):
    def __init__(self, policy: AttentionPolicy) -> None:
        super().__init__()
        self.policy = copy.deepcopy(policy).requires_grad_(False)
        self.average = nn.Buffer(torch.zeros(()))
        """Of the costs of earlier batches. With this batch's in it, the gradient would be biased."""
        self.replacements = nn.Buffer(torch.zeros((), dtype=torch.int64))


def _greedy_costs(policy: AttentionPolicy, batch: Batch) -> Tensor:
    with torch.no_grad():
        return roll_out(policy, batch, sample=False).costs[:, 0]


class DynamicAttention(Routing):
    def __init__(self, spec: RoutingSpec) -> None:
        super().__init__(spec)
        self.baseline = Baseline(self.policy)
        self.state = {"baseline": self.baseline}
        self.weight = 0.0
        """Of the rollout in the baseline. The rest is the moving average's."""

    def step(self, run: Run) -> None:
        batch, baseline, warmup = self.draw(run), self.baseline, self.spec.warmup_epochs
        self.weight = min(1.0, run.step // self.steps_per_epoch(run) / warmup) if warmup else 1.0
        if not run.step:  # a warm start's weights arrive after the trainer is built
            baseline.policy.load_state_dict(self.policy.state_dict())
            sampled = run.map(lambda chunk: {"cost": roll_out(self.policy, chunk, sample=True).costs}, batch)
            baseline.average.copy_(sampled.cost.mean())
        cost = run.update(self.objective, batch)["cost"]
        baseline.average.lerp_(cost, 1 - (self.spec.warmup_decay or 0.0))

    def objective(self, batch: Batch) -> Iterator[Losses]:
        expected = self.baseline.average.expand(batch.rows)
        if self.weight:
            expected = expected.lerp(_greedy_costs(self.baseline.policy, batch), self.weight)
        with torch.set_grad_enabled(not self.spec.memory_efficient):
            rollout = roll_out(self.policy, batch, sample=True, record=True)
        excess = rollout.costs - expected[:, None]
        metrics = {"cost": rollout.costs.mean(), "baseline": expected.mean()}
        for leg in rollout.legs:  # each has a graph of its own
            yield Losses(policy=(excess * leg.log_probability(self.policy)).mean(), metrics=metrics)
            metrics = {}

    def end_epoch(self, run: Run) -> Mapping[str, float]:
        values = {"train/baseline_weight": self.weight}
        if run.step % self.steps_per_epoch(run):  # the job ends within an epoch, and may be resumed for the rest
            return values
        baseline = self.baseline
        source = draw_instances(
            self.spec, self.spec.baseline_instances or 2, run.seed, "test", int(baseline.replacements)
        )
        source.to(run.device)
        policies = {"ours": self.policy, "theirs": baseline.policy}
        costs = run.map(
            lambda chunk: {who: _greedy_costs(each, chunk) for who, each in policies.items()}, Rows.of(source)
        )
        ours, theirs = costs.ours.tolist(), costs.theirs.tolist()
        if replaced := (chance := p_value(ours, theirs)) < (self.spec.significance or 0.0):
            baseline.policy.load_state_dict(self.policy.state_dict())
            baseline.replacements.add_(1)
            against = f"{statistics.fmean(ours):.4f} against {statistics.fmean(theirs):.4f}"
            evidence = f"its greedy cost is {against}, on {len(ours):,} instances (p = {chance:.2g})"
            run.event("baseline", f"The policy becomes the baseline: {evidence}.")
        return values | {"train/baseline_p_value": chance, "train/baseline_replaced": float(replaced)}
