"""A classifier that is fed by DataLoaders with persistent workers."""

from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.speed.race.peers.contest import OPTIONS, Clock, network
from benchmarks.speed.race.slow_rows import SlowRows

training, validation = (
    DataLoader(SlowRows(Path(OPTIONS.data), split), 128, True, num_workers=OPTIONS.workers, persistent_workers=True)
    for split in ("train", "validation")
)
model = network()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, fused=True)

clock, over = Clock().start(), False
while not over:
    for inputs, targets in training:
        optimizer.zero_grad()
        cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    with torch.no_grad():
        loss = sum(cross_entropy(model(inputs), targets, reduction="sum") for inputs, targets in validation)
    over = clock.time_is_up()
clock.report(model)
