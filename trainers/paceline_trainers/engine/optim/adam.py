"""torch's fused Adam, through its functional form, as the optimizer would gather its tensors anew at each step.

The bits are the same, except that on a CPU a moment that has decayed to a subnormal number is set to zero.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

FLUSH_EVERY = 32
"""Once a unit is dead, rounding keeps its moments subnormal for ever, and Intel's processors are slow on those.

`torch.set_flush_denormal` would hold only for some threads, and would change the arithmetic of the user's own code.
"""


class DirectAdam:
    """Drives an Adam or AdamW, whose groups and state stay its own."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._state: object = None
        self._tensors: list[list[list[Any]]] = []

    def step(self, skip: Tensor | None) -> None:
        """If `skip` is 1, nothing changes; the host need not know which it is."""
        optimizer = self._optimizer
        if optimizer.state is not self._state:  # the first step makes the state, and loading one replaces it
            optimizer.found_inf = skip
            optimizer.step()
            self._gather()
        else:
            self._step_directly(skip)
        count = next(iter(optimizer.state.values()))["step"]
        if count.is_cpu and not count.item() % FLUSH_EVERY:
            for moment in (each for _, *moments, _ in self._tensors for kind in moments for each in kind):
                torch.hardshrink(moment, torch.finfo(torch.float32).tiny, out=moment)

    def _step_directly(self, skip: Tensor | None) -> None:
        for group, tensors in zip(self._optimizer.param_groups, self._tensors, strict=True):
            weights, means, squares, largest_squares, steps = tensors
            adam(
                weights,
                [weight.grad for weight in weights],
                means,
                squares,
                largest_squares,
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=group["amsgrad"],
                maximize=group["maximize"],
                decoupled_weight_decay=group["decoupled_weight_decay"],
                fused=True,
                found_inf=skip,
            )

    def _gather(self) -> None:
        self._state = state = self._optimizer.state
        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step")
        self._tensors = [
            [weights, *([state[each][name] for each in weights if name in state[each]] for name in names)]
            for weights in (group["params"] for group in self._optimizer.param_groups)
        ]
