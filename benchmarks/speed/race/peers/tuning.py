"""One trial of the sweep row, for Ray Tune and for Optuna: the tuned bare loop, with our schedule's length."""

import torch
from torch import nn

from benchmarks.speed.race.peers.contest import OPTIONS, images, network


def accuracies(lr, batch_size, data=None):
    """After each epoch."""
    (pixels, labels), (held_out, answers) = data or (images("train"), images("validation"))
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    steps = OPTIONS.epochs * -(-len(labels) // batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, lr, total_steps=steps, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(OPTIONS.epochs):
        for rows in torch.randperm(len(labels)).split(batch_size):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            accuracy = float((model(held_out).argmax(1) == answers).float().mean())
        yield accuracy
