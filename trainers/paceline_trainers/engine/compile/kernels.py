"""Compiles a trace with AOTInductor, and keeps the result on disk. Loading it again needs no compiler."""

import hashlib
import inspect
import platform
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from paceline.locks import locked
from paceline_trainers.engine.compile import rewrites
from paceline_trainers.engine.compile.compilers import cannot_go_on, missing_for_step
from paceline_trainers.engine.compile.tracing import Trace, UntraceableError

Kernel = Callable[[list[Tensor]], list[Tensor]]

OPTIONS = {
    "fallback_random": True,  # the same random numbers as in eager mode
    "deterministic": True,  # no choice by timing
    "compile_threads": 1,
    "aot_inductor.precompile_headers": False,
    "aot_inductor.compile_wrapper_opt_level": "O0",  # it only calls the kernels
}
LARGEST_GRAPHED = 10_000_000
"""With more numbers than this in a step's inputs, a GPU is not kept waiting by the launches of its kernels."""


class Origin(Enum):
    JOB = "loaded from the job's stored steps"
    CACHE = "loaded from the worker's cache of compiled steps"
    COMPILER = "compiled"


@dataclass(frozen=True)
class KernelFolders:
    cache: Path | None = None
    """The worker's, which other jobs load from too."""
    stored: Path | None = None
    """What earlier attempts of this job ran. None of that is ever put in the cache."""
    keep: Callable[[str], None] = lambda name: None
    """Is told of each file in the cache that the job runs."""

    @property
    def has_stored(self) -> bool:
        return bool(self.stored and any(self.stored.glob("*.pt2")))


def kernel_for(trace: Trace, inputs: list[Tensor], folders: KernelFolders, tell: Callable[[Origin], None]) -> Kernel:
    device = inputs[0].device
    name = _name(trace, device)
    kernel = _stored(folders.stored / name, inputs) if folders.stored else None
    tell(Origin.JOB if kernel else Origin.CACHE)
    if not kernel:
        with nullcontext(folders.cache) if folders.cache else tempfile.TemporaryDirectory() as cache:
            kernel = _cached(Path(cache, name), trace, inputs, tell)
        folders.keep(name)
    is_small = device.type == "cuda" and sum(each.numel() for each in inputs) <= LARGEST_GRAPHED
    return _CudaGraph(kernel, len(inputs) - len(trace.held)) if is_small else kernel


def _name(trace: Trace, device: torch.device) -> str:
    """Of all that the code depends on. A machine's numbers of cores and sockets are not among that."""
    cpu = sorted(each for each in torch.cpu.get_capabilities().items() if not each[0].startswith("num_"))
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else None, cpu
    settings = (torch.__version__, machine, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled())
    # The digest covers the graph's code, which names its device, and so each GPU has its own.
    key = f"{trace.digest}{settings}{OPTIONS}{inspect.getsource(rewrites)}"
    return f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.pt2"


def _stored(package: Path, inputs: list[Tensor]) -> Kernel | None:
    try:
        return _load(package, inputs) if _is_whole(package) else None
    except RuntimeError as error:  # such as that it needs a newer C++ library than this machine has
        print(f"the job's stored step does not load here: {str(error).partition(chr(10))[0]}", flush=True)
        return None


def _cached(package: Path, trace: Trace, inputs: list[Tensor], tell: Callable[[Origin], None]) -> Kernel:
    """Of the processes that want the same kernel, one compiles it while the others wait."""
    package.parent.mkdir(parents=True, exist_ok=True)
    if not _is_whole(package):
        if missing := missing_for_step(inputs[0].device):
            raise cannot_go_on(missing)
        tell(Origin.COMPILER)
        with locked(package.with_suffix(".lock")):
            if not _is_whole(package):
                _build(trace.graph, inputs, package)
    return _load(package, inputs)


def _load(package: Path, inputs: list[Tensor]) -> Kernel:
    """torch unpacks the package in /tmp, and removes that only in a process that ends normally, which no rank does."""
    before, device = _unpacked(), inputs[0].device
    loader = torch._C._aoti.AOTIModelPackageLoader(
        str(package), "model", True, 1, -1 if device.index is None else device.index
    )
    if device.type == "cuda":  # the first call reads the GPU's kernels from their files
        loader.run([each.clone() for each in inputs])
    for folder in _unpacked() - before:
        shutil.rmtree(folder, ignore_errors=True)
    return loader.run


def _unpacked() -> set[bytes]:
    """The folders of the packages that this process has loaded."""
    return set(re.findall(rb" (/tmp/aotinductor_\w{6})/", Path("/proc/self/maps").read_bytes()))


def _is_whole(package: Path) -> bool:
    try:
        with zipfile.ZipFile(package) as archive:
            return archive.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile):
        return False


def _for_any_layout(graph: fx.GraphModule) -> fx.GraphModule:
    """`torch.export` turns cuDNN off, and so expects other strides of a convolution than the recorded views rely on."""
    for node in graph.graph.nodes:
        if node.target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
            node.target = torch.ops.aten.reshape.default
    graph.recompile()
    return graph


def _build(graph: fx.GraphModule, inputs: list[Tensor], package: Path) -> None:
    from torch._inductor import aoti_compile_and_package, config
    from torch._inductor.exc import CppCompileError
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    for killed in package.parent.glob(f"{package.stem}-*"):
        shutil.rmtree(killed, ignore_errors=True)
    scratch = tempfile.TemporaryDirectory(prefix=f"{package.stem}-", dir=package.parent)
    # torch would first build a trial for each kind of AVX, a third of its time. Any compiler with C++20 has them.
    trusting = config.patch({"cpp.vec_isa_ok": True} if platform.machine() == "x86_64" else {})
    with scratch as folder, temporary_cache_dir(folder), trusting, torch.no_grad():
        try:
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's own use of it
            graph = rewrites.rewritten(graph, inputs) if inputs[0].is_cpu else _for_any_layout(graph)
            program, built = torch.export.export(graph, tuple(inputs)), f"{folder}/step.pt2"
            aoti_compile_and_package(program, package_path=built, inductor_configs=dict(OPTIONS))
        except (RuntimeError, AssertionError, ValueError) as error:
            cause: Any = getattr(error, "inner_exception", error)
            if isinstance(cause, CppCompileError | OSError | MemoryError | torch.OutOfMemoryError):
                # This may not recur, so to go on eagerly would give this attempt other bits than the next.
                last = str(cause).strip()[-500:]
                raise OSError(f"the step could not be compiled; `compile: false` avoids that. {last}") from error
            raise UntraceableError(f"torch cannot compile it: {str(cause).strip().splitlines()[0]}") from error
        Path(built).replace(package)


class _CudaGraph:
    """Replays a kernel's launches as one. Its first `varying` inputs are copied to where they were at the capture."""

    def __init__(self, kernel: Kernel, varying: int) -> None:
        self._kernel, self._varying = kernel, varying
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        if self._graph is not None:
            torch._foreach_copy_(self._inputs, inputs[: self._varying])
            self._graph.replay()
            return self._outputs
        outputs = self._kernel(inputs)  # a capture runs nothing
        self._graph, self._inputs = torch.cuda.CUDAGraph(), [each.clone() for each in inputs[: self._varying]]
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._outputs = self._kernel([*self._inputs, *inputs[self._varying :]])
        return outputs
