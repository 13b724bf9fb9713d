"""Decides whether a job is compiled, and how. Nothing here depends on a clock, or on what is cached."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from paceline.spec import JobSpec, TrainingSpec
from paceline_trainers.engine.batches import TensorSource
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
_CUDA_HEADERS = ("cuda.h", "cuda_runtime.h", "cuda_bf16.h", "cuda_fp16.h", "cuda_fp8.h")
"""Those that AOTInductor's code includes."""
_KNOWN = ("torch.nn.", "paceline_trainers.")


@dataclass(frozen=True)
class CompileChoice:
    scope: Literal["step", "networks"] | None = None
    why: str | None = None
    """Why it is not the whole step, for a job that would have wanted that."""
    lacks_compiler: bool = False


def choose(
    spec: TrainingSpec, trainer: Trainer, modules: nn.Module, run: Run, group: Group, own_code: bool
) -> CompileChoice:
    if not spec.compile or (spec.compile == "auto" and not _pays(trainer, modules, run, own_code)):
        return CompileChoice()
    choice = CompileChoice("step")
    if why := _untraceable(trainer, modules):
        obstacle = spec.trainer.compile_obstacle if isinstance(spec, JobSpec) else None
        if obstacle or spec.compile == "auto":
            return CompileChoice(why=obstacle or why)
        choice = CompileChoice("networks", why)
    missing = missing_compiler(group.device)
    if group.device.type == "cuda" and choice.scope == "step":
        missing = missing or missing_toolkit()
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
    if own_code or not isinstance(run.source, TensorSource):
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


def missing_compiler(device: torch.device) -> str | None:
    """What to install, if torch would find no compiler that works. Triton needs one for C, beside that for C++."""
    for variable, usual in [("CXX", "g++"), *([("CC", "gcc")] if device.type == "cuda" else [])]:
        if not shutil.which(sought := os.environ.get(variable, usual)):
            remedy = (
                f"Install {usual} there (on Debian, apt-get install {usual}), or set {variable} to a compiler's path"
            )
            return f'the worker has no compiler "{sought}". {remedy}'
    command = [compiler := os.environ.get("CXX", "g++"), "-std=c++20", "-fopenmp", "-fsyntax-only", "-x", "c++", "-"]
    if subprocess.run(command, input=b"#include <omp.h>", capture_output=True).returncode:
        return f'the worker\'s compiler "{compiler}" does not take C++20 with OpenMP. Set CXX to a newer one'
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "the worker lacks Python's headers. On Debian, apt-get install python3-dev"
    return None


def missing_toolkit() -> str | None:
    """What to install, if the code that launches a step's CUDA kernels would not build. Triton makes the kernels."""
    from torch._inductor.cpp_builder import get_cpp_torch_device_options

    remedy = "Install the CUDA toolkit or paceline[cuda] there, and set CUDA_HOME to its folder"
    try:
        _, headers, _, _, libraries, *_ = get_cpp_torch_device_options("cuda", aot_mode=True)
    except OSError:
        return f"the worker has no CUDA toolkit. {remedy}"
    folders = [*(f"-I{each}" for each in headers), *(f"-L{each}" for each in libraries)]
    with tempfile.TemporaryDirectory() as scratch:
        command = [os.environ.get("CXX", "g++"), "-x", "c++", "-", "-shared", "-fPIC", *folders, "-o", f"{scratch}/a"]
        source = "".join(f"#include <{name}>\n" for name in _CUDA_HEADERS)
        if (done := subprocess.run(command, input=source, capture_output=True, text=True)).returncode:
            cause = next((line.partition("error: ")[2] for line in done.stderr.splitlines() if "error: " in line), "")
            return f"the headers of the worker's CUDA toolkit do not compile ({cause}). {remedy}"
        if subprocess.run([*command, "-lcuda"], input=b"", capture_output=True).returncode:
            return "the worker's linker finds no libcuda.so. Link that name to libcuda.so.1 in a folder on LIBRARY_PATH"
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
