"""Whether a device works: `python -m paceline_worker.runtime.probe cuda:1`.

It exits 0, or exits 1 with the cause and its remedy as one line on stdout. It needs a process of its own, because most
CUDA errors spoil the context for good, and the caller needs a timeout, because a call to a lost GPU may never return.
"""

import re
import sys

import torch

SIZE = 256
MIN_DRIVERS = {"12": 525, "13": 580}
"""The oldest NVIDIA driver that runs each major version of CUDA."""

# CUDA's errors reach Python as a few general classes, so only their text tells them apart.
DIAGNOSES = {
    "not compiled with CUDA": "This build of torch has no CUDA. Install a CUDA build of torch.",
    "no NVIDIA driver": (
        "No NVIDIA driver is loaded. Install {driver}; in Docker, also install the NVIDIA Container Toolkit and pass "
        "--gpus all."
    ),
    "driver on your system is too old|driver version is insufficient": (
        "The NVIDIA driver is too old for this torch, which is built for CUDA {cuda}. Install {driver}, or a build of "
        "torch for the CUDA version that nvidia-smi shows."
    ),
    "unsupported display driver|forward compatibility was attempted": (
        "The NVIDIA kernel module and libcuda have different versions. Reboot if the driver was just upgraded; "
        "otherwise remove the cuda-compat package or reinstall the driver."
    ),
    "system not yet initialized": "The GPUs' NVSwitch fabric is not up. Start the service nvidia-fabricmanager.",
    "no kernel image|ARCH_MISMATCH": (
        "This torch, built for CUDA {cuda}, has no kernels for the card's architecture. Install a build that has: the "
        "one for CUDA 12.6 covers Maxwell, Pascal and Volta."
    ),
    "ECC error|NVLink error": (
        "The GPU has an uncorrectable memory or link error. Reset it with nvidia-smi --gpu-reset, or reboot; replace "
        "the card if the error returns."
    ),
    "busy or unavailable": (
        "The GPU is busy or unavailable. End the process that nvidia-smi lists on it, or take it out of exclusive "
        "compute mode."
    ),
    "out of memory|ALLOC_FAILED": "The device has no free memory. End the processes that hold it.",
    "No CUDA GPUs|no CUDA-capable device|invalid device ordinal": (
        "CUDA does not see this GPU. Check CUDA_VISIBLE_DEVICES; if nvidia-smi does not list it either, it is lost: "
        "reboot."
    ),
    "unknown error|launch failure|launch timed out": (
        "The GPU does not answer, and may have fallen off the bus. Look for Xid errors in dmesg, and reboot."
    ),
}


def diagnose(error: Exception) -> str:
    """The likely cause of a device's error and its remedy, on one line."""
    cuda = torch.version.cuda or "none"
    oldest = MIN_DRIVERS.get(cuda.partition(".")[0])
    driver = f"driver {oldest} or later" if oldest else "the latest driver"
    for pattern, diagnosis in DIAGNOSES.items():
        if re.search(pattern, str(error)):
            return diagnosis.format(cuda=cuda, driver=driver)
    first_line = str(error).strip().partition("\n")[0]
    return f"A test computation failed with {type(error).__name__}: {first_line}. Check nvidia-smi and dmesg."


def probe(device: str) -> str | None:
    """What is wrong with the device, or None if it multiplies two matrices correctly."""
    # Sums of these small integers are exact in float32 and in TF32, in any order.
    left, right = torch.randint(-8, 9, (2, SIZE, SIZE), generator=torch.Generator().manual_seed(0))
    try:
        # The conversion runs one of torch's own kernels, which an old card may lack though cuBLAS works on it.
        product = (left.to(device).float() @ right.to(device).float()).cpu()
    except Exception as error:
        return diagnose(error)
    if not torch.equal(product, (left @ right).float()):
        return "The device computed a wrong matrix product. Undo any overclocking, check its cooling, or replace it."
    return None


if __name__ == "__main__":
    if fault := probe(sys.argv[1]):
        print(fault)
        sys.exit(1)
