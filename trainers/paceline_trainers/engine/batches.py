"""Where rows come from. A batch is a list of row numbers until a rank fetches its own chunks of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from paceline.machine import usable_memory

DEVICE_MEMORY_SHARE = 0.25
"""Data that takes no more than this share of a GPU's free memory lives on it."""
HOST_MEMORY_SHARE = 0.5
"""Data that is larger than this share of the machine's memory is likely to be read from the disk."""


class Batch(dict[str, Tensor]):
    """Named tensors with the same number of rows, also reachable as attributes."""

    def __getattr__(self, name: str) -> Tensor:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"the batch has no {name!r}; it has {', '.join(self)}") from None

    @property
    def rows(self) -> int:
        """The length of its tensors."""
        return next(iter(self.values())).shape[0]

    def chunk(self, start: int, stop: int) -> "Batch":
        """The rows from `start` up to `stop`, as views."""
        if start == 0 and stop >= self.rows:
            return Batch(self)
        return Batch({name: tensor[start:stop] for name, tensor in self.items()})


class Source(Protocol):
    """Maps row numbers to a batch."""

    def __len__(self) -> int: ...

    def fetch(self, indices: Tensor) -> Batch: ...

    def name_of(self, index: int) -> str:
        """How the user would find this row in their data."""

    def to(self, device: torch.device) -> None:
        """From now on, deliver batches on `device`."""


class OwnSampler(NamedTuple):
    batches_per_pass: int
    batch: Callable[[int], Tensor]
    """The rows of the n-th batch ever drawn."""


@dataclass(frozen=True)
class Drawing:
    """How a run draws its batches. The last two may be called from any thread, and must change no batch."""

    seed: int
    batch_size: int
    own_chunks: Callable[[Tensor], list[Tensor]]
    """Those of a batch that this rank will fetch."""
    expected: Callable[[], int]
    """About how many batches the job will have drawn at its end."""


class OrderedSource(ABC):
    """A source that decides the order of its own rows, as it cannot read them in just any."""

    sample: Source
    """Some of its rows, which can be read in any order."""

    @abstractmethod
    def sampler(self, drawing: Drawing) -> OwnSampler: ...


def at_random(source: Source) -> Source:
    """For whatever wants rows from anywhere in `source`."""
    return source.sample if isinstance(source, OrderedSource) else source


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
        return self.indices.shape[0]

    def chunk(self, start: int, stop: int, compact: bool = False) -> Batch:
        """Only a `CompactSource` has a `compact` form."""
        indices = self.indices if not start and stop >= self.rows else self.indices[start:stop]
        return self.source.fetch_compact(indices) if compact else self.source.fetch(indices)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Splits:
    train: Source | None
    validation: Source | None = None
    test: Source | None = None

    def close(self) -> None:
        """End the threads and processes that load rows ahead."""
        for source in (self.train, self.validation, self.test):
            if close := getattr(getattr(source, "prefetcher", source), "close", None):
                close()


class CompactSource(ABC):
    """Its rows stay compact until the `encoders` get a chunk, each the tensor of its name."""

    def __init__(self, encoders: Mapping[str, nn.Module]) -> None:
        self._encoders, self._device = encoders, torch.device("cpu")

    @property
    @abstractmethod
    def widest(self) -> int:
        """The most numbers that a row has in any one tensor, such as an image's pixels."""

    @abstractmethod
    def fetch_compact(self, indices: Tensor) -> Batch: ...

    def to(self, device: torch.device) -> None:
        self._device = device
        for encoder in self._encoders.values():
            encoder.to(device)

    def fetch(self, indices: Tensor) -> Batch:
        return self.encode(self.fetch_compact(indices))

    def encode(self, batch: Batch) -> Batch:
        """A compiled step does this itself."""
        return Batch(batch, **{name: encoder(batch[name]) for name, encoder in self._encoders.items()})


class TensorSource(CompactSource):
    """Rows of tensors, which may be memory-mapped. `inputs` stay compact until `encoder` gets a chunk."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        subset: Tensor | None = None,
        encoder: nn.Module | None = None,
        names: Sequence[str] = (),
        place: Callable[[int], str] | None = None,
    ) -> None:
        super().__init__({} if encoder is None else {"inputs": encoder})
        self._tensors = Batch(tensors)
        self._subset = subset
        self._place = names.__getitem__ if names else place or "row {}".format
        self._home = torch.device("cpu")
        self.is_far = False
        """Whether the rows do not fit the device, so that it pays to `expect` them."""
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._expected: list[dict[bytes, Future[Batch]]] = []

    def __len__(self) -> int:
        return self._tensors.rows if self._subset is None else len(self._subset)

    @property
    def widest(self) -> int:
        return max(math.prod(each.shape[1:]) for each in self._tensors.values())

    def name_of(self, index: int) -> str:
        return self._place(index if self._subset is None else int(self._subset[index]))

    def to(self, device: torch.device) -> None:
        super().to(device)
        size = sum(tensor.nbytes for tensor in self._tensors.values())
        if device.type != "cuda":
            self.is_far = size > HOST_MEMORY_SHARE * usable_memory()
        elif size <= DEVICE_MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]:
            self._tensors = Batch({name: tensor.to(device) for name, tensor in self._tensors.items()})
            self._home = device
        self.is_far |= self._home != device

    def expect(self, chunks: Sequence[Tensor]) -> None:
        """Have a thread gather the next batch's chunks. Encoding is random, and so waits for `fetch`."""
        coming = {each.numpy().tobytes(): self._thread.submit(self._gather, each) for each in chunks}
        self._expected = [*self._expected[-1:], coming]

    def fetch_compact(self, indices: Tensor) -> Batch:
        ready = self._expected[0].pop(indices.cpu().numpy().tobytes(), None) if self._expected else None
        batch = ready.result() if ready else self._gather(indices)
        if self._home != self._device:
            batch = Batch({name: send(each, self._device) for name, each in batch.items()})
        return batch

    def _gather(self, indices: Tensor) -> Batch:
        indices = send(indices if self._subset is None else self._subset[indices], self._home)
        return Batch({name: each.index_select(0, indices) for name, each in self._tensors.items()})


def send(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy from memory that is not pinned would make the host wait for the GPU.
    return tensor if tensor.device == device else tensor.pin_memory().to(device, non_blocking=True)
