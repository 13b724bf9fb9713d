"""A DistributedDataParallel script that knows nothing of Paceline."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--out", type=Path, default=Path("out"))
arguments = parser.parse_args()

dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
device = torch.device("cuda", dist.get_node_local_rank()) if torch.cuda.is_available() else torch.device("cpu")

torch.manual_seed(0)
points = torch.randn(2400, 2, device=device)
inside = (points.norm(dim=1) < 1.2).long()
network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 2)).to(device)
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for epoch in range(1, arguments.epochs + 1):
    for batch in torch.randperm(1920).split(96):
        rows = batch[rank::world_size]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points[rows]), inside[rows]).backward()
        optimizer.step()
    if rank == 0:
        accuracy = (network(points[1920:]).argmax(1) == inside[1920:]).float().mean()
        print(f"epoch {epoch} on {world_size} ranks: valid accuracy {accuracy:.3f}")

if rank == 0:
    arguments.out.mkdir(exist_ok=True)
    torch.save(network.state_dict(), arguments.out / "model.pt")
dist.destroy_process_group()
