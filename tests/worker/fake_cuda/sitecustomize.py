"""With this folder on PYTHONPATH, torch seems to be built for CUDA 13.0 and to see the GPUs that FAKE_GPUS lists.

Each is null if it works, or the text of the error that it raises. With FAKE_CUDA_ERROR, CUDA does not start at all.
The arithmetic is the CPU's.
"""

import json
import os

import torch

GPUS = json.loads(os.environ["FAKE_GPUS"])
to = torch.Tensor.to


def init():
    if error := os.environ.get("FAKE_CUDA_ERROR"):
        raise RuntimeError(error)


def to_fake_gpu(tensor, device, *more, **options):
    if str(device).startswith("cuda:"):
        if error := GPUS[torch.device(device).index]:
            raise torch.AcceleratorError(error)
        device = "cpu"
    return to(tensor, device, *more, **options)


torch.version.cuda = "13.0"
torch.cuda.init = init
torch.cuda.device_count = lambda: len(GPUS)
torch.cuda.get_device_name = lambda device: "Fake T4"
torch.Tensor.to = to_fake_gpu
