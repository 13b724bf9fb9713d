"""A plain PyTorch script. The three lines that mention `job` give it curves and a clean resume."""

import os
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

from paceline import job

EPOCHS = 30
checkpoint = Path(os.environ.get("PACELINE_OUTPUT", "."), "checkpoint.pt")

pixels, labels = load_digits(return_X_y=True)
pixels, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

done = 0
if checkpoint.exists():
    state = torch.load(checkpoint)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["epoch"]

for epoch in range(done + 1, EPOCHS + 1):
    torch.manual_seed(epoch)
    for rows in torch.randperm(1500).split(50):
        loss = nn.functional.cross_entropy(model(pixels[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    accuracy = (model(pixels[1500:]).argmax(1) == labels[1500:]).float().mean()
    print(f"epoch {epoch}: loss {loss:.4f}, accuracy {accuracy:.3f}")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, checkpoint)

    job.report({"train/loss": loss, "val/accuracy": accuracy}, step=epoch, total_steps=EPOCHS)
    job.save()
    if job.should_stop():
        break
