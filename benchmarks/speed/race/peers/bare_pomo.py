"""Paceline's own policy and rollouts in a bare loop, with instances drawn on the device."""

import torch

from benchmarks.speed.race.peers.contest import OPTIONS, Clock
from paceline.spec.families.routing import RoutingSpec
from paceline_trainers.engine import Batch
from paceline_trainers.families.routing.trainer import Pomo

trainer, device = Pomo(spec := RoutingSpec(**OPTIONS.trainer)), OPTIONS.device
policy = trainer.policy.to(device)
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3, fused=True)


def instances(count):
    demands = torch.randint(1, 10, (count, spec.customers + 1), device=device)
    demands[:, 0] = 0
    places = torch.rand(count, spec.customers + 1, 2, device=device)
    return Batch(places=places, demands=demands, capacity=torch.full([count], spec.capacity, device=device))


def step():
    optimizer.zero_grad()
    trainer.objective(instances(OPTIONS.batch_size)).parts["policy"].backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimizer.step()


step()
clock, over = Clock().start(), False
while not over:
    for _ in range(spec.instances_per_epoch // OPTIONS.batch_size):
        step()
    with torch.no_grad():
        for _ in range(spec.validation_instances // OPTIONS.batch_size):
            trainer.evaluate(instances(OPTIONS.batch_size))["cost"].mean().item()
    over = clock.time_is_up()
clock.report(policy)
