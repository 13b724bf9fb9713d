"""Runs a trainer's networks through torch.compile, with kernels that do not depend on what has run before."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from paceline_trainers.engine.errors import TrainingError

SHAPES = 256
"""The most input shapes to compile for. Past its own limit, torch would go on uncompiled, with other bits."""


def missing_compiler(device: torch.device) -> str | None:
    """What to install, if torch.compile would find no compiler. Triton needs one for C, and a CPU one for C++."""
    variable, usual = ("CC", ["gcc", "clang"]) if device.type == "cuda" else ("CXX", ["g++"])
    sought = [os.environ[variable]] if variable in os.environ else usual
    if any(map(shutil.which, sought)):
        return None
    remedy = f"Install {usual[0]} there (on Debian, apt-get install {usual[0]}), or set {variable} to a compiler's path"
    return f'the worker has no compiler "{sought[0]}". {remedy}'


def compile_networks(networks: nn.ModuleList, device: torch.device, deterministic: bool) -> None:
    if missing := missing_compiler(device):
        raise TrainingError("user_code", f"compile: {missing}. Or submit the job with compile: false.")
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = SHAPES
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch._functorch.config.donated_buffer = False  # several parts' losses may go back through one graph
    _compile(networks, {"deterministic": deterministic, "compile_threads": 1})


def _compile(module: nn.Module, options: dict[str, Any]) -> None:
    if type(module).forward is nn.Module.forward:  # it only holds others
        for child in module.children():
            _compile(child, options)
    elif next(module.parameters(), None) is not None and "forward" not in vars(module):
        # In place, so that weights keep their names. A kernel for any shape would be made only after a second shape.
        module.forward = torch.compile(_plain(module.forward), dynamic=False, options=options)


def _plain(forward: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile passes over a function of torch.nn's own, unless it is called from elsewhere."""
    return lambda *arguments, **named: forward(*arguments, **named)
