"""Whether this machine can compile, and what to install if it cannot."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import torch

from paceline_trainers.engine.errors import TrainingError

_CUDA_HEADERS = ("cuda.h", "cuda_runtime.h", "cuda_bf16.h", "cuda_fp16.h", "cuda_fp8.h")
"""Those that AOTInductor's code includes."""


def cannot_go_on(why: str | None) -> TrainingError:
    message = f"The job must go on compiled to give the same model, but {why}. Then resume it."
    return TrainingError("environment", message)


def missing_for_step(device: torch.device) -> str | None:
    return missing_compiler(device) or (missing_toolkit() if device.type == "cuda" else None)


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
