"""torch's fused Adam, without the Python that gathers its tensors anew at each step.

The bits are the same, except that on a CPU a moment that has decayed to a subnormal number is set to zero.
"""

from typing import Any

import torch
from torch import Tensor

VERIFIED_TORCH = ("2.12", "2.13", "2.14")
"""The kernels are private to torch. Add a release here once `DirectAdam` passes its test on it."""
FLUSH_EVERY = 32
"""Once a unit is dead, rounding keeps its moments subnormal for ever, and Intel's processors are slow on those.

`torch.set_flush_denormal` would hold only for some threads, and would change the arithmetic of the user's own code.
"""


def is_verified() -> bool:
    """Whether `DirectAdam` is known to match the installed torch's own optimizer."""
    return ".".join(torch.__version__.split(".")[:2]) in VERIFIED_TORCH


class DirectAdam:
    """Drives an Adam or AdamW, whose groups and state stay its own."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._state: object = None
        self._tensors: list[list[list[Tensor]]] = []
        self._counts = torch.empty(0)
        """Each parameter's count of steps is a view of this, so that one call raises them all."""

    def step(self, skip: Tensor | None) -> None:
        """If `skip` is 1, nothing changes; the host need not know which it is."""
        optimizer = self._optimizer
        if optimizer.state is not self._state:  # the first step makes the state, and loading one replaces it
            optimizer.found_inf = skip
            optimizer.step()
            self._gather()
        else:
            self._step_directly(skip)
        if self._counts.is_cpu and not self._counts[0].item() % FLUSH_EVERY:
            for moment in (each for _, *moments, _ in self._tensors for kind in moments for each in kind):
                torch.hardshrink(moment, torch.finfo(torch.float32).tiny, out=moment)

    def _step_directly(self, skip: Tensor | None) -> None:
        self._counts.add_(1)
        for group, (weights, *moments, steps) in zip(self._optimizer.param_groups, self._tensors, strict=True):
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            kernel(  # type: ignore[call-overload]
                weights,
                [weight.grad for weight in weights],
                *moments,
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=group["amsgrad"],
                maximize=group["maximize"],
                found_inf=skip,
            )
        if skip is not None:
            self._counts.sub_(skip)

    def _gather(self) -> None:
        self._state = state = self._optimizer.state
        self._counts = torch.stack([each["step"] for each in state.values()])
        for each, count in zip(state.values(), self._counts, strict=True):
            each["step"] = count
        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
        self._tensors = [
            [weights, *([state[each][name] for each in weights if name in state[each]] for name in names)]
            for weights in (group["params"] for group in self._optimizer.param_groups)
        ]
