"""Seeds depend on where they are used, never on the rank or on history. So no generator's state is saved."""

import hashlib
import math
import random
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor


def derive_seed(*place: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(place).encode(), digest_size=8).digest()) >> 1


def permutation(rows: int, *place: int | str) -> Tensor:
    return torch.randperm(rows, generator=torch.Generator().manual_seed(derive_seed(*place)))


class Seeder:
    """Seeds the generators that dropout and sampling draw from."""

    def __init__(self, seed: int, device: torch.device, own_code: bool) -> None:
        """Own code may also draw from `random` and from NumPy, which no built-in trainer does."""
        self._seed = seed
        self._own_code = own_code
        # torch.manual_seed visits every kind of device, which is too slow to do for each chunk.
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            self._generators.append(torch.cuda.default_generators[device.index])

    def seed(self, *place: int | str) -> None:
        self.set(derive_seed(self._seed, *place))

    def set(self, value: int) -> None:
        for generator in self._generators:
            generator.manual_seed(value)
        if self._own_code:
            random.seed(value)
            np.random.seed(value % 2**32)


class GeneratorStates:
    """A copy of the state of every generator that a `Seeder` seeds."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._host = device, torch.get_rng_state().numpy().tobytes()
        self._on_device = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        kind, words, *rest = np.random.get_state()
        self.in_python: tuple[Any, ...] = (random.getstate(), kind, np.asarray(words).tobytes(), *rest)

    def matches(self, other: "GeneratorStates") -> bool:
        """On the host."""
        return (self._host, self.in_python) == (other._host, other.in_python)

    def restore(self) -> None:
        torch.set_rng_state(torch.frombuffer(bytearray(self._host), dtype=torch.uint8))
        if self._on_device is not None:
            torch.cuda.set_rng_state(self._on_device, self._device)
        plain, kind, words, position, has_normal, normal = self.in_python
        random.setstate(plain)
        np.random.set_state((kind, np.frombuffer(words, np.uint32), position, has_normal, normal))


class BatchSampler:
    """The rows of the n-th batch ever drawn. Each pass over the data has its own shuffle."""

    def __init__(self, seed: int, rows: int, batch_size: int) -> None:
        self._batch_size = batch_size
        self.batches_per_pass = math.ceil(rows / batch_size)
        self._shuffle = lru_cache(2)(partial(permutation, rows, seed, "order"))

    def batch(self, number: int) -> Tensor:
        pass_, index = divmod(number, self.batches_per_pass)
        return self._shuffle(pass_)[index * self._batch_size : (index + 1) * self._batch_size]
