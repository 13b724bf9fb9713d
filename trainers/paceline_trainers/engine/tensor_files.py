"""Reads a few rows of a safetensors file, and writes one tensor by tensor.

The library maps a whole file to read a slice, and writes only tensors that are all in memory at once.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from paceline.formats.checkpoint import CheckpointError
from paceline_trainers.engine.deferred import Deferred, Span, read_rows

_DTYPES: dict[str, torch.dtype] = {
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}
_LENGTH_BYTES = 8


def read_tensors(path: Path) -> dict[str, Tensor]:
    """They are deferred, so the file must stay."""
    with safetensors.safe_open(path, "pt", backend="pread") as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
        entries, data = {key: header[key] for key in checked.offset_keys()}, file.tell()
    if others := {each["dtype"] for each in entries.values()} - _DTYPES.keys():
        raise CheckpointError(f"{path.name} has weights of the type {min(others)}, which cannot be trained")
    return {
        key: _at(path, data + each["data_offsets"][0], each["shape"], _DTYPES[each["dtype"]])
        for key, each in entries.items()
    }


def _at(path: Path, offset: int, shape: list[int], dtype: torch.dtype) -> Deferred:
    like = torch.empty(shape, dtype=dtype, device="meta")

    def read(rows: Span) -> Tensor:
        first = rows.indices(len(like))[0] if isinstance(rows, slice) else 0
        tensor = torch.empty(like[rows].shape, dtype=dtype)
        with path.open("rb") as file:
            file.seek(offset + first * math.prod(shape[1:]) * dtype.itemsize)
            if file.readinto(_bytes_of(tensor)) != tensor.nbytes:
                raise CheckpointError(f"{path} has changed since it was opened")
        return tensor

    return Deferred(like, read)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Only one of them is in memory at a time, if they are deferred."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    ordered = sorted(tensors, key=lambda key: -tensors[key].itemsize)  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in ordered:
        each = tensors[key]
        offsets = [end, end := end + each.nbytes]
        header[key] = {"dtype": names[each.dtype], "shape": list(each.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for key in ordered:
            file.write(_bytes_of(read_rows(tensors[key])))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
