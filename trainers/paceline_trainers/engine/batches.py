"""Where rows come from. A batch is a list of row numbers until a rank fetches its own chunks of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

DEVICE_MEMORY_SHARE = 0.25
"""Data that takes no more than this share of a GPU's free memory lives on it."""


class Batch(dict[str, Tensor]):
    """Named tensors with the same number of rows, also reachable as attributes."""

    def __getattr__(self, name: str) -> Tensor:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the batch has no {name!r}; it has {', '.join(self)}") from None

    @property
    def rows(self) -> int:
        return len(next(iter(self.values())))

    def chunk(self, start: int, stop: int) -> "Batch":
        return Batch({name: tensor[start:stop] for name, tensor in self.items()})


class Source(Protocol):
    """Maps row numbers to a batch."""

    def __len__(self) -> int: ...

    def fetch(self, indices: Tensor) -> Batch: ...

    def name_of(self, index: int) -> str:
        """How the user would find this row in their data."""

    def to(self, device: torch.device) -> None:
        """From now on, deliver batches on `device`."""


@dataclass(frozen=True)
class Rows:
    """A batch that has not been fetched."""

    source: Source
    indices: Tensor

    @classmethod
    def of(cls, source: Source) -> "Rows":
        return cls(source, torch.arange(len(source)))

    @property
    def rows(self) -> int:
        return len(self.indices)

    def chunk(self, start: int, stop: int) -> Batch:
        return self.source.fetch(self.indices[start:stop])


@dataclass(frozen=True)
class Splits:
    train: Source | None
    validation: Source | None = None
    test: Source | None = None


class TensorSource:
    """Rows of tensors, which may be memory-mapped. `inputs` stay compact until `encoder` gets a chunk."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        subset: Tensor | None = None,
        encoder: nn.Module | None = None,
        names: Sequence[str] = (),
    ) -> None:
        self._tensors = Batch(tensors)
        self._subset = subset
        self._encoder = encoder
        self._names = names
        self._home = self._device = torch.device("cpu")

    def __len__(self) -> int:
        return self._tensors.rows if self._subset is None else len(self._subset)

    def name_of(self, index: int) -> str:
        row = index if self._subset is None else int(self._subset[index])
        return self._names[row] if self._names else f"row {row}"

    def to(self, device: torch.device) -> None:
        self._device = device
        if self._encoder is not None:
            self._encoder.to(device)
        if device.type == "cuda":
            size = sum(tensor.nbytes for tensor in self._tensors.values())
            if size <= DEVICE_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]:
                self._tensors = Batch({name: tensor.to(device) for name, tensor in self._tensors.items()})
                self._home = device

    def fetch(self, indices: Tensor) -> Batch:
        if self._subset is not None:
            indices = self._subset[indices]
        indices = send(indices, self._home)
        batch = Batch({name: send(each.index_select(0, indices), self._device) for name, each in self._tensors.items()})
        if self._encoder is not None:
            batch["inputs"] = self._encoder(batch["inputs"])
        return batch


def send(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy from memory that is not pinned would make the host wait for the GPU.
    return tensor if tensor.device == device else tensor.pin_memory().to(device, non_blocking=True)
