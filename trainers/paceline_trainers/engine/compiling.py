"""Runs a trainer's networks through torch.compile, with kernels that do not depend on what has run before."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

SHAPES = 256
"""For which the networks may be compiled. Past its own limit torch would go on uncompiled, with other bits."""


def compile_networks(networks: nn.ModuleList, deterministic: bool) -> None:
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
