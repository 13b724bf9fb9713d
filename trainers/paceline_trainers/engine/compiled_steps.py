"""Runs chunks through compiled kernels. Their shapes alone decide which, so every attempt does the same."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from paceline_trainers.engine import kernels
from paceline_trainers.engine.batches import Batch
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.optimizers import PartOptimizer
from paceline_trainers.engine.parts import Losses, Objective
from paceline_trainers.engine.randomness import GeneratorStates
from paceline_trainers.engine.totals import ScalarNames
from paceline_trainers.engine.tracing import Trace, UntraceableError, trace

MAX_SHAPES = 32
CHECK_EVERY = 1024
"""Own code is traced again after 1, 2, 4 and so on chunks, and then this often, to see that it has not changed."""

Pieces = Callable[[Objective, Batch], Iterable[tuple[Losses, bool]]]


@dataclass
class _Compiled:
    trace: Trace
    kernel: kernels.Kernel
    calls: int = 0


class CompiledSteps:
    def __init__(
        self,
        trainer: object,
        modules: nn.Module,
        parts: Mapping[str, PartOptimizer],
        cache: Path | None,
        event: Callable[[str], None],
        busy: Callable[[bool], None],
        is_checked: bool,
    ) -> None:
        self._trainer, self._modules, self._parts = trainer, modules, parts
        self._cache, self._event, self._busy, self._is_checked = cache, event, busy, is_checked
        self._known: dict[Hashable, _Compiled | None] = {}

    def run(
        self, pieces: Pieces, objective: Objective, chunk: Batch, batch_rows: int, denominator: Tensor
    ) -> tuple[ScalarNames, Tensor] | None:
        """The chunk's scalars and gradients, or None if it is to run eagerly."""
        key: Hashable = None
        if getattr(objective, "__self__", None) is self._trainer:
            layouts = [(name, each.shape, each.stride(), each.dtype) for name, each in chunk.items()]
            key = (pieces, objective, batch_rows, *layouts)
        if key not in self._known:
            if len(self._known) == MAX_SHAPES:
                advice = "pad them to a few sizes, or set compile: false"
                raise TrainingError("user_code", f"compile: the chunks have over {MAX_SHAPES} shapes; {advice}")
            self._busy(True)
            self._known[key] = self._compile(pieces, objective, chunk, batch_rows, denominator)
            self._busy(False)
        if not (compiled := self._known[key]):
            return None
        if self._is_checked:
            if compiled.calls and not (compiled.calls & (compiled.calls - 1) and compiled.calls % CHECK_EVERY):
                _check_same(compiled.trace, self._trace(pieces, objective, chunk, batch_rows), objective)
            compiled.calls += 1
        return compiled.trace.layout, compiled.kernel([*chunk.values(), denominator, *compiled.trace.held])[0]

    def _compile(
        self, pieces: Pieces, objective: Objective, chunk: Batch, batch_rows: int, denominator: Tensor
    ) -> _Compiled | None:
        name, began, missed = getattr(objective, "__name__", "The objective"), time.monotonic(), []

        def on_miss() -> None:
            print(f"compiling {name}", flush=True)
            missed.append(True)

        states = GeneratorStates(denominator.device)
        try:
            if getattr(objective, "__self__", None) is not self._trainer:
                raise UntraceableError("it is not a method of the trainer")
            traced = self._trace(pieces, objective, chunk, batch_rows)
            kernel = kernels.kernel_for(traced, [*chunk.values(), denominator, *traced.held], self._cache, on_miss)
        except UntraceableError as error:
            self._event(f"`{name}` runs eagerly, as {error}.")
            return None
        finally:
            states.restore()
        how = "compiled" if missed else "loaded from the worker's cache of compiled steps"
        self._event(f"`{name}` was {how} in {time.monotonic() - began:.1f} s.")
        return _Compiled(traced, kernel)

    def _trace(self, pieces: Pieces, objective: Objective, chunk: Batch, batch_rows: int) -> Trace:
        """It leaves no mark, or the result would depend on the step at which an attempt began."""
        live = [*chunk.values(), *self._modules.buffers()]
        before, states = [each.detach().clone() for each in live], GeneratorStates(live[0].device)
        try:
            traced = trace(lambda each: pieces(objective, each), chunk, batch_rows, self._parts)
            if states.in_python != GeneratorStates(live[0].device).in_python:
                raise UntraceableError("it draws from `random` or NumPy")
        finally:
            states.restore()
            for each, was in zip(live, before, strict=True):
                if not torch.equal(each, was):
                    each.detach().copy_(was)
        return traced


def _check_same(first: Trace, again: Trace, objective: Objective) -> None:
    if first.digest != again.digest or not all(
        one.is_set_to(other) or torch.equal(one, other) for one, other in zip(first.held, again.held, strict=True)
    ):
        raise TrainingError(
            "user_code",
            f"compile: `{objective.__name__}` has changed since it was compiled, so the trainer is not `traceable`. "
            "Keep a number that changes in a tensor, and change that in place; or set compile: false.",
        )
