"""A pretend GPU, which finds tensors on the wrong device where there is no real one.

The arithmetic is the CPU's. Each storage that would be on the GPU carries a mark, which the results of torch's
functions inherit, and a call that CUDA would refuse raises. Kernels, streams and NCCL are not imitated.
"""

import os
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import torch._dynamo  # an optimizer imports it, and it inspects functions that are replaced below
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline_trainers.engine import Group

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")

MAY_SPAN_DEVICES = {"copy_", "_foreach_copy_", "_has_compatible_shallow_copy_type", "__set__"}
HOST_ONLY = {"numpy", "__array__", "pin_memory"}


class WrongDeviceError(AssertionError):
    """Not a RuntimeError, which the code under test might catch."""


def is_on_gpu(tensor):
    return tensor.layout is torch.strided and hasattr(tensor.untyped_storage(), "on_gpu")


def tensors_in(*values):
    found = [each for each in values if isinstance(each, Tensor)]
    for each in values:
        if isinstance(each, list | tuple):
            found += tensors_in(*each)
    return found


def placed_on_gpu(result):
    for tensor in tensors_in(result):
        if tensor.layout is torch.strided:
            tensor.untyped_storage().on_gpu = True
    return result


def require(condition, name, fault):
    if not condition:
        raise WrongDeviceError(f"{name}: {fault}")


def moved(tensor, *arguments, copy=False, **options):
    """`Tensor.to`. A move between the devices is a copy."""
    device, dtype, _, memory_format = torch._C._nn._parse_to(*arguments, **options)
    if device is not None and device.type == "meta":
        return tensor.to(*arguments, **options)
    like = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None if device else tensor
    to_gpu = device.type == "cuda" if like is None else is_on_gpu(like)
    copy |= to_gpu != is_on_gpu(tensor)
    result = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format or torch.preserve_format)
    return placed_on_gpu(result) if to_gpu else result


def indexed(function, tensor, index, *value):
    """An index on the host may pick from a tensor on the GPU, but not the other way round."""
    name, indices = function.__name__, [each for each in tensors_in(index) if each.dim()]
    require(is_on_gpu(tensor) or not any(map(is_on_gpu, indices)), name, "the index is on the GPU, the tensor is not")
    for each in tensors_in(*value) if indices else ():  # writing to a slice is a copy, which may span devices
        require(not each.dim() or is_on_gpu(each) == is_on_gpu(tensor), name, "the values are on the other device")
    result = function(tensor, index, *value)
    return placed_on_gpu(result) if is_on_gpu(tensor) else result


def check_together(name, inputs):
    """With a tensor on the GPU, only a scalar that is just read may be on the host."""
    require(name not in HOST_ONLY, name, "needs a tensor on the host")
    in_place = name.endswith("_") and not name.endswith("__")
    for each in inputs:
        is_scalar = not each.dim() and name not in ("cat", "stack") and not (in_place and each is inputs[0])
        require(is_scalar or is_on_gpu(each), name, "got tensors on both the GPU and the host")


class Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        match name:
            case "__get__":
                answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
                attribute = getattr(function.__self__, "__name__", "")
                return answers[attribute] if attribute in answers and is_on_gpu(arguments[0]) else function(*arguments)
            case "to":
                return moved(*arguments, **options)
            case "cpu" | "cuda":
                return moved(arguments[0], name)
            case "__getitem__" | "__setitem__":
                return indexed(function, *arguments)
            case "pin_memory" if not is_on_gpu(arguments[0]):
                return arguments[0].clone()
            case _ if name in MAY_SPAN_DEVICES or name in ("device", "_parse_to"):
                return function(*arguments, **options)
        # An optimizer moves `found_inf` to the device that torch's C++ code sees, which is the CPU.
        inputs = tensors_in(*arguments, *(value for key, value in options.items() if key != "found_inf"))
        if on_gpu := any(map(is_on_gpu, inputs)):
            check_together(name, inputs)
        if options.get("device") is not None and (on_gpu := torch.device(options["device"]).type == "cuda"):
            options["device"] = CPU
            if name in ("as_tensor", "asarray"):  # which would return the host's own memory
                return moved(function(*arguments, **options), GPU)
        require(not on_gpu or options.get("generator") is None, name, "got the host's generator for the GPU")
        result = function(*arguments, **options)
        return placed_on_gpu(result) if on_gpu else result


@contextmanager
def pretend_gpu(free_bytes=1 << 40):
    """Gives a group of one rank on the pretend GPU. With no `free_bytes`, datasets stay on the host."""
    answers = {"set_device": None, "init": None, "is_bf16_supported": True, "max_memory_allocated": 1}
    answers |= {"mem_get_info": (free_bytes, free_bytes), "Event": mock.Mock()}
    answers |= {"device_count": 1, "get_device_capability": (9, 0)}
    cuda = {name: mock.Mock(return_value=answer) for name, answer in answers.items()}
    cpu_autocast = partial(torch.autocast, "cpu")
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ))
        stack.enter_context(mock.patch.multiple(torch.cuda, default_generators=(torch.Generator(),), **cuda))
        stack.enter_context(mock.patch.object(torch, "autocast", lambda _, *rest, **more: cpu_autocast(*rest, **more)))
        stack.enter_context(Placement())
        yield Group(GPU)
