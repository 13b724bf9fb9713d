"""Seeds depend on where they are used, never on the rank or on history. So no generator's state is saved."""

import hashlib
import math
import random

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
        value = derive_seed(self._seed, *place)
        for generator in self._generators:
            generator.manual_seed(value)
        if self._own_code:
            random.seed(value)
            np.random.seed(value % 2**32)


class BatchSampler:
    """The rows of the n-th batch ever drawn. Each pass over the data has its own shuffle."""

    def __init__(self, seed: int, rows: int, batch_size: int) -> None:
        self._seed = seed
        self._rows = rows
        self._batch_size = batch_size
        self.batches_per_pass = math.ceil(rows / batch_size)
        self._pass = -1
        self._shuffle = torch.empty(0)

    def batch(self, number: int) -> Tensor:
        pass_, index = divmod(number, self.batches_per_pass)
        if pass_ != self._pass:
            self._pass, self._shuffle = pass_, permutation(self._rows, self._seed, "order", pass_)
        return self._shuffle[index * self._batch_size : (index + 1) * self._batch_size]
