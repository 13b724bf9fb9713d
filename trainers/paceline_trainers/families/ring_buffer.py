"""State that holds the latest rows."""

import torch
from torch import Tensor, nn


class RingBuffer(nn.Module):
    holds_data = True
    """It is filled between updates, alike on all ranks, so the engine need not copy it for each chunk."""

    def __init__(self, size: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.points: Tensor = nn.Buffer(torch.zeros(size, *shape))
        self.added = 0

    def add(self, points: Tensor) -> None:
        points = points[: len(self.points)]
        self.points[(self.added + torch.arange(len(points), device=points.device)) % len(self.points)] = points
        self.added += len(points)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.added)

    def set_extra_state(self, state: Tensor) -> None:
        self.added = int(state)
