"""The device on which a trained model predicts, and the type that it computes in."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from paceline.errors import PacelineError
from paceline_trainers.data.pretrained import PretrainedBase
from paceline_trainers.engine.deferred import materialize

LARGE_PARAMETERS = 500_000_000
"""Beside the embeddings. Models of this size are published and served in bf16."""
ROOM = 1.5
"""The free memory that a GPU must have, over the size of those parameters: for the embeddings, and for the rows."""
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Without cuDNN's, which builds a plan for each new length, and so for each token that is generated."""
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Seat:
    device: torch.device = CPU
    precision: str = "fp32"

    @classmethod
    def choose(cls, device: str | torch.device, precision: str, base: PretrainedBase | None) -> Self:
        """The precision follows from the model and the kind of GPU alone, never from the memory that is free."""
        if (precision := precision.lower()) not in ("auto", "fp32", "bf16"):
            raise PacelineError(f'there is no precision "{precision}"; choose auto, fp32 or bf16')
        name, parameters = str(device).lower(), base.parameters if base else 0
        chosen = _named(name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu")
        on_gpu = chosen.type == "cuda"
        is_half = precision == "bf16" or (
            precision == "auto"
            and on_gpu
            and parameters >= LARGE_PARAMETERS
            and torch.cuda.get_device_capability(chosen)[0] >= 8
        )
        needed = ROOM * parameters * (2 if is_half else 4)
        if name == "auto" and on_gpu and needed and needed > torch.cuda.mem_get_info(chosen)[0]:
            return cls.choose(CPU, precision, base)
        return cls(chosen, "bf16" if is_half else "fp32")

    @property
    def is_half(self) -> bool:
        return self.precision == "bf16"

    def take(self, modules: nn.Module, is_pretrained: bool) -> None:
        """A pretrained model's weights take the type too. Its buffers, such as rotary frequencies, need fp32."""
        for module in modules.modules() if self.is_half and is_pretrained else ():
            if not isinstance(module, nn.modules.batchnorm._BatchNorm):
                for weight in module.parameters(recurse=False):
                    weight.data = weight.data.bfloat16()
        materialize([*modules.parameters(), *modules.buffers()], self.device)
        modules.to(self.device)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """On a GPU, with the kernels that give the same bits each time, where there are such."""
        was_on = torch.are_deterministic_algorithms_enabled()
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        if switches := self.device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.is_half), sdpa_kernel(ATTENTION):
                yield
        finally:
            if switches:
                torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def _named(name: str) -> torch.device:
    if name == "cpu":
        return CPU
    if not (found := re.fullmatch(r"(?:cuda|gpu)(?::(\d{1,3}))?", name, re.ASCII)):
        raise PacelineError(f'there is no device "{name}"; choose auto, cpu, cuda, or one such as cuda:1')
    if (index := int(found[1] or 0)) >= (count := torch.cuda.device_count()):
        raise PacelineError(f"there is no device {name}, as torch finds {count} GPU{'s' * (count != 1)} here")
    return torch.device("cuda", index)
