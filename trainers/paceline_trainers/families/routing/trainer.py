"""What both methods of routing share, and POMO, which needs little more."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from paceline.formats.figures import Figure, RoutePlan, Routes
from paceline.formats.instances import Instance, Solution
from paceline.spec import BestSpec
from paceline.spec.families.routing import RoutingSpec
from paceline_trainers.engine import Batch, Losses, Part, Rows, Run, Source, Trainer
from paceline_trainers.engine.batches import send
from paceline_trainers.families.routing.instances import Uploaded, draw_instances
from paceline_trainers.families.routing.networks import AttentionPolicy
from paceline_trainers.families.routing.rollouts import roll_out
from paceline_trainers.families.routing.solving import Search, solve

DRAWN = 6


class Routing(Trainer):
    best = BestSpec(metric="val/cost")

    def __init__(self, spec: RoutingSpec) -> None:
        self.spec = spec
        self.policy = AttentionPolicy(spec.network, dynamic=spec.method == "dynamic_attention")
        self.parts = {"policy": Part(self.policy)}
        self._instances_per_epoch = spec.instances_per_epoch or 1

    def steps_per_epoch(self, run: Run) -> int:
        self._alive = run.alive
        return math.ceil(self._instances_per_epoch / run.batch_size)

    def draw(self, run: Run) -> Batch:
        """This step's instances."""
        left = self._instances_per_epoch - run.step % self.steps_per_epoch(run) * run.batch_size
        drawn = draw_instances(self.spec, count := min(run.batch_size, left), run.seed, run.step)
        return Batch({name: send(each, run.device) for name, each in Rows.of(drawn).chunk(0, count).items()})

    def evaluate(self, batch: Batch) -> Mapping[str, Tensor]:
        if isinstance(batch, Uploaded):
            costs = [self._solve(each).cost for each in batch.instances]
            return {"cost": torch.tensor(costs, dtype=torch.float64, device=self.policy.room.device)}
        return {"cost": roll_out(self.policy, batch, sample=False, all_starts=True).costs.amin(1)}

    def figures(self, outputs: Batch, source: Source) -> Mapping[str, Figure]:
        batch = Rows.of(source).chunk(0, DRAWN)
        if isinstance(batch, Uploaded):
            instances = batch.instances
        else:
            rows = zip(
                batch.places.double().cpu().numpy(), batch.demands.cpu().numpy(), batch.capacity.tolist(), strict=True
            )
            instances = [Instance(f"instance {number}", *row) for number, row in enumerate(rows, start=1)]
        solutions = list(map(self._solve, instances))
        return {"routes": Routes(plans=list(map(plan_of, solutions)))}

    def _solve(self, instance: Instance) -> Solution:
        """With any number of vehicles, as an untrained policy must have a score too."""
        return solve(self.policy, replace(instance, vehicles=None), Search("greedy"), self._alive)


class Pomo(Routing):
    """Rolls out from every first customer, with the mean of those tours as the baseline of each."""

    def step(self, run: Run) -> None:
        run.update(self.objective, self.draw(run))

    def objective(self, batch: Batch) -> Losses:
        rollout = roll_out(self.policy, batch, sample=True, all_starts=True, record=True)
        costs, (leg,) = rollout.costs, rollout.legs
        loss = ((costs - costs.mean(1, keepdim=True)) * leg.log_probability(self.policy)).mean()
        return Losses(policy=loss, metrics={"cost": costs.mean()})


def plan_of(solution: Solution) -> RoutePlan:
    instance = solution.instance
    routes = [instance.places[list(route)].tolist() for route in solution.routes]
    return RoutePlan(
        name=instance.name, cost=solution.cost, depot=instance.places[instance.depot].tolist(), routes=routes
    )
