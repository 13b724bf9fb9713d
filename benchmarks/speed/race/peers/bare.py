"""A hand-tuned classifier: tensor indexing, fused AdamW, channels_last. Under torchrun, in DistributedDataParallel."""

import os

import torch
from torch import distributed  # noqa: TID251
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from benchmarks.speed.race.peers.contest import OPTIONS, Clock, images, network, table

rank, ranks, device = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), OPTIONS.device
torch.backends.cudnn.benchmark = True
if is_ensemble := OPTIONS.network["name"] == "tabular":
    (x, y), (val_x, val_y), model = table()
else:
    (x, y), (val_x, val_y), model = images("train", device), images("validation", device), network().to(device)
trained = model
if ranks > 1:
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # as Paceline's ranks do
    distributed.init_process_group("gloo")
    trained = DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, fused=True)
precision = torch.autocast(device, torch.bfloat16, enabled=OPTIONS.precision == "bf16")
size = OPTIONS.batch_size // ranks


def step(rows):
    with precision:
        outputs, targets = trained(x.index_select(0, rows)), y.index_select(0, rows)
        if is_ensemble:
            outputs, targets = outputs.flatten(0, 1), targets.repeat(len(outputs))
        loss = cross_entropy(outputs, targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def validate():
    totals = torch.zeros(2, device=device)
    for inputs, targets in list(zip(val_x.split(size), val_y.split(size), strict=True))[rank::ranks]:
        with precision:
            outputs = model(inputs).mean(0) if is_ensemble else model(inputs)
        totals += torch.stack([cross_entropy(outputs, targets, reduction="sum"), (outputs.argmax(1) == targets).sum()])
    return totals


step(torch.arange(size, device=device))
clock, over = Clock().start(), False
while not over:
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(clock.epochs))
    for rows in order[rank::ranks].to(device).split(size):
        step(rows)
    news = torch.tensor([*validate().tolist(), clock.time_is_up()])
    if ranks > 1:
        distributed.all_reduce(news)
    over = bool(news[-1])
if rank == 0:
    clock.report(model)
if ranks > 1:
    distributed.destroy_process_group()
