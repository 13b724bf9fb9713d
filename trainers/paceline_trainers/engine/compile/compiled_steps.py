"""Runs chunks through compiled kernels. Their shapes alone decide which, so every attempt does the same."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from paceline_trainers.engine.batches import Batch
from paceline_trainers.engine.compile import kernels
from paceline_trainers.engine.compile.tracing import Trace, UntraceableError, trace, trace_forward
from paceline_trainers.engine.errors import TrainingError
from paceline_trainers.engine.optim.optimizers import PartOptimizer
from paceline_trainers.engine.parts import Losses, Objective
from paceline_trainers.engine.randomness import GeneratorStates
from paceline_trainers.engine.totals import ScalarNames

MAX_SHAPES = 32
CHECK_EVERY = 1024
"""Own code is traced again after 1, 2, 4 and so on chunks, and then this often, to see that it has not changed."""

Pieces = Callable[[Objective, Batch], Iterable[tuple[Losses, bool]]]
Forward = Callable[[Tensor], Tensor]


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
        folders: kernels.KernelFolders,
        event: Callable[[str], None],
        busy: Callable[[bool], None],
        is_checked: bool,
    ) -> None:
        self._trainer, self._modules, self._parts = trainer, modules, parts
        self._folders, self._event, self._busy, self._is_checked = folders, event, busy, is_checked
        self._known: dict[Hashable, _Compiled | None] = {}

    def run(
        self, pieces: Pieces, objective: Objective, chunk: Batch, batch_rows: int, denominator: Tensor
    ) -> tuple[ScalarNames, Tensor] | None:
        """The chunk's scalars and gradients, or None if it is to run eagerly."""
        name, inputs = getattr(objective, "__name__", "The objective"), [*chunk.values(), denominator]
        if getattr(objective, "__self__", None) is not self._trainer:
            self._find(None, name, _refuse, inputs)
            return None
        layouts = [(column, each.shape, each.stride(), each.dtype) for column, each in chunk.items()]
        record = partial(trace, partial(pieces, objective), chunk, batch_rows, self._parts)
        if not (compiled := self._find((pieces, objective, batch_rows, *layouts), name, record, inputs)):
            return None
        return compiled.trace.layout, compiled.kernel([*inputs, *compiled.trace.held])[0]

    def forward(self, name: str, function: Forward, rows: Tensor) -> Forward:
        """A `function` that needs no gradients, compiled if it can be, for tensors that are laid out as `rows` is."""
        key = (name, rows.shape, rows.stride(), rows.dtype)
        if not (compiled := self._find(key, name, partial(trace_forward, function, rows), [rows])):
            return function
        kernel, held = compiled.kernel, compiled.trace.held
        return lambda each: kernel([each, *held])[0]

    def _find(self, key: Hashable, name: str, record: Callable[[], Trace], inputs: list[Tensor]) -> _Compiled | None:
        if key not in self._known:
            if len(self._known) == MAX_SHAPES:
                advice = "pad them to a few sizes, or set compile: false"
                raise TrainingError("user_code", f"compile: the chunks have over {MAX_SHAPES} shapes; {advice}")
            self._busy(True)
            self._known[key] = self._compile(name, record, inputs)
            self._busy(False)
        if (compiled := self._known[key]) and self._is_checked:
            if compiled.calls and not (compiled.calls & (compiled.calls - 1) and compiled.calls % CHECK_EVERY):
                _check_same(compiled.trace, self._trace(record, inputs), name)
            compiled.calls += 1
        return compiled

    def _compile(self, name: str, record: Callable[[], Trace], inputs: list[Tensor]) -> _Compiled | None:
        began, how = time.monotonic(), kernels.Origin.CACHE

        def tell(origin: kernels.Origin) -> None:
            nonlocal how
            if (how := origin) is kernels.Origin.COMPILER:
                print(f"compiling {name}", flush=True)

        states = GeneratorStates(inputs[-1].device)
        try:
            traced = self._trace(record, inputs)
            kernel = kernels.kernel_for(traced, [*inputs, *traced.held], self._folders, tell)
        except UntraceableError as error:
            self._event(f"`{name}` runs eagerly, as {error}.")
            return None
        finally:
            states.restore()
        self._event(f"`{name}` was {how.value} in {time.monotonic() - began:.1f} s.")
        return _Compiled(traced, kernel)

    def _trace(self, record: Callable[[], Trace], inputs: list[Tensor]) -> Trace:
        """It leaves no mark, or the result would depend on the step at which an attempt began."""
        live = [*inputs, *self._modules.buffers()]
        before, states = [each.detach().clone() for each in live], GeneratorStates(live[0].device)
        try:
            traced = record()
            if states.in_python != GeneratorStates(live[0].device).in_python:
                raise UntraceableError("it draws from `random` or NumPy")
        finally:
            states.restore()
            for each, was in zip(live, before, strict=True):
                if not torch.equal(each, was):
                    each.detach().copy_(was)
        return traced


def _refuse() -> Trace:
    raise UntraceableError("it is not a method of the trainer")


def _check_same(first: Trace, again: Trace, name: str) -> None:
    if first.digest != again.digest or not all(
        one.is_set_to(other) or torch.equal(one, other) for one, other in zip(first.held, again.held, strict=True)
    ):
        raise TrainingError(
            "user_code",
            f"compile: `{name}` has changed since it was compiled, so the trainer is not `traceable`. "
            "Keep a number that changes in a tensor, and change that in place; or set compile: false.",
        )
