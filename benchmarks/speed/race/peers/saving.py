"""How long torch.save holds up a loop."""

import time
from pathlib import Path

import torch

from benchmarks.speed.race.peers.contest import OPTIONS, network, report

model, stalled = network(), 0.0
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
files = [Path(OPTIONS.data, f"saved-{number}.pt") for number in range(OPTIONS.saves)]
for file in files:
    model(torch.rand(2, 784)).sum().backward()
    optimizer.step()
    began = time.perf_counter()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    stalled += time.perf_counter() - began
for file in files:
    file.unlink()
report(seconds=stalled / len(files))
