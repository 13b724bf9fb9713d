"""Two views of a row: from the data, or by random changes to a whole chunk on its device."""

import math

import torch
from torch import Tensor, nn

from paceline.spec.families.representation import ViewSpec
from paceline_trainers.data.description import Inputs
from paceline_trainers.data.images.augment import Augment
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.engine import Batch, Source
from paceline_trainers.families.generative.spaces import ArraySpace


class PairedSource:
    """The first source's batches, with the second's inputs as `second`."""

    def __init__(self, first: Source, second: Source) -> None:
        self._first, self._second = first, second

    def __len__(self) -> int:
        return len(self._first)

    def name_of(self, index: int) -> str:
        return self._first.name_of(index)

    def to(self, device: torch.device) -> None:
        self._first.to(device)
        self._second.to(device)

    def fetch(self, indices: Tensor) -> Batch:
        return Batch(self._first.fetch(indices), second=self._second.fetch(indices).inputs)


class ViewMaker(nn.Module):
    """From a chunk's inputs to changed ones, on the same scale."""

    def __init__(self, spec: ViewSpec, inputs: Inputs) -> None:
        super().__init__()
        self.spec, self.shape = spec, inputs.network_shape
        self.space = ArraySpace(inputs) if len(self.shape) == 3 and not isinstance(inputs, TableInputs) else None
        self.augment = Augment(spec)
        owners = inputs.owners() if isinstance(inputs, TableInputs) else torch.arange(math.prod(self.shape))
        self.cells = int(owners.max()) + 1
        self.owners = nn.Buffer(owners, persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        spec = self.spec
        if self.space:
            shares = self.augment((self.space(rows) + 1) / 2).clamp(0, 1)
            if spec.gamma > 1:
                shares = shares ** (spec.gamma ** shares.new_empty(len(rows), 1, 1, 1).uniform_(-1, 1))
            rows = self.space.as_inputs(shares * 2 - 1)
        if spec.swap:
            rows = self._swapped(rows)
        return rows + spec.noise * torch.randn_like(rows) if spec.noise else rows

    def _swapped(self, rows: Tensor) -> Tensor:
        """A cell moves whole: a category with all its slots, and a number with the flag for its gap."""
        size, own = (len(rows), self.cells), torch.arange(len(rows), device=rows.device).unsqueeze(1)
        chosen = torch.rand(size, device=rows.device) < self.spec.swap
        donors = torch.where(chosen, torch.randint(len(rows), size, device=rows.device), own)
        return rows.flatten(1).gather(0, donors[:, self.owners]).reshape(rows.shape)
