"""Decides whether a job is compiled, and how. Nothing here depends on a clock, or on what is cached."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from paceline.spec import JobSpec, TrainingSpec
from paceline_trainers.engine.batches import CompactSource
from paceline_trainers.engine.compile.compilers import missing_compiler, missing_for_step
from paceline_trainers.engine.distributed.group import Group
from paceline_trainers.engine.run import Run
from paceline_trainers.engine.trainer import Trainer

LEAST_UPDATES = 20_000
"""From about so many on, a job repays the compiling of its step by itself."""
LEAST_PIXELS = 400_000_000
"""The same for a network with convolutions, whose steps are fewer and longer. It counts over all its updates."""
MOST_PARAMETERS = 5_000_000
"""A larger network spends its time in matrix products, which compiling does not speed up."""
SHAPES = 256
"""The most input shapes to compile a network for. Past its own limit, torch would go on uncompiled, with other bits."""
_KNOWN = ("torch.nn.", "paceline_trainers.")


@dataclass(frozen=True)
class CompileChoice:
    scope: Literal["step", "networks"] | None = None
    why: str | None = None
    """Why it is not the whole step, for a job that would have wanted that."""
    lacks_compiler: bool = False


def choose(
    spec: TrainingSpec, trainer: Trainer, modules: nn.Module, run: Run, group: Group, own_code: bool, has_stored: bool
) -> CompileChoice:
    """A job that `has_stored` steps is already a compiled one, and may need no compiler."""
    if (
        spec.shard_weights
        or not spec.compile
        or (spec.compile == "auto" and not _pays(trainer, modules, run, own_code))
    ):
        return CompileChoice()
    choice = CompileChoice("step")
    if why := _untraceable(trainer, modules):
        obstacle = spec.trainer.compile_obstacle if isinstance(spec, JobSpec) else None
        if obstacle or spec.compile == "auto":
            return CompileChoice(why=obstacle or why)
        choice = CompileChoice("networks", why)
    if choice.scope == "step":
        missing = None if has_stored else missing_for_step(group.device)
    else:
        missing = missing_compiler(group.device)
    group.sum(lacking := torch.tensor(float(bool(missing)), device=group.device))
    if lacking:
        elsewhere = "another of the job's workers cannot compile. Run `paceline doctor` there"
        return CompileChoice(why=missing or elsewhere, lacks_compiler=True)
    return choice


def _pays(trainer: Trainer, modules: nn.Module, run: Run, own_code: bool) -> bool:
    """On a GPU it has never been measured. Own convolutions may come with pooling that `rewrites` leaves slow."""
    if run.device.type != "cpu" or sum(each.numel() for each in modules.parameters()) > MOST_PARAMETERS:
        return False
    updates = run.total_steps * trainer.updates_per_step
    if not any(isinstance(each, nn.modules.conv._ConvNd) for each in modules.modules()):
        return updates >= LEAST_UPDATES
    if own_code or not isinstance(run.source, CompactSource):
        return False
    return updates * min(run.batch_size, len(run.source)) * run.source.widest >= LEAST_PIXELS


def _untraceable(trainer: Trainer, modules: nn.Module) -> str | None:
    """A class of the user's must say so itself, as it may add anything to the class that it derives from."""
    kind = type(trainer)
    if not kind.__module__.startswith(_KNOWN):
        return None if vars(kind).get("traceable") else f"{kind.__name__} does not set `traceable = True`"
    if not trainer.traceable:
        return "this trainer's objective cannot be traced"
    for module in modules.modules():
        if not (type(module).__module__.startswith(_KNOWN) or vars(type(module)).get("traceable")):
            return f"{type(module).__name__} does not set `traceable = True`"
        hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
        for added in filter(None, [vars(module).get("forward"), *(hook for each in hooks for hook in each.values())]):
            if not added.__module__.startswith(_KNOWN):
                return f"a {type(module).__name__} has a hook"
    return None


def compile_networks(networks: nn.ModuleList, deterministic: bool) -> None:
    """Through torch.compile, which checks at each call that nothing in Python has changed."""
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
