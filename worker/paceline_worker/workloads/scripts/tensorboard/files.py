"""Reads the scalars of an event file that is still being written.

A record is its length in 8 bytes, their checksum in 4, an `Event`, and that one's checksum. TensorBoard's own reader
holds any length in memory, and checks each byte of an image in Python.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

MAX_RECORD_BYTES = 1 << 16
"""A larger one holds a picture, a sound or a graph, and is passed over unread."""
_HEAD, _TAIL = struct.Struct("<QI"), struct.Struct("<I")
_TENSORS = {
    1: ("<f4", "float_val"),
    2: ("<f8", "double_val"),
    3: ("<i4", "int_val"),
    9: ("<i8", "int64_val"),
    19: ("<f2", "half_val"),
}
"""By TensorFlow's number for a type: its layout, and the field that has its values if they are not packed."""


class DamagedRecordError(Exception):
    """A record's length is wrong, so the next one cannot be found."""


class Scalar(NamedTuple):
    tag: str
    step: int
    value: float
    time: float


def events(file: IO[bytes], start: int, stop: int) -> Iterator[tuple[int, Any]]:
    """Those of the records that are whole before `stop`, each with its end. One that is of no use is None."""
    from tensorboardX.proto.event_pb2 import Event  # only now, as most scripts write no events
    from tensorboardX.record_writer import masked_crc32c

    while len(head := os.pread(file.fileno(), _HEAD.size, start)) == _HEAD.size and start < stop:
        length, checksum = _HEAD.unpack(head)
        if masked_crc32c(head[:8]) != checksum:
            raise DamagedRecordError
        if (end := start + _HEAD.size + length + _TAIL.size) > stop:
            return
        event = None
        if length <= MAX_RECORD_BYTES:
            data = os.pread(file.fileno(), length + _TAIL.size, start + _HEAD.size)
            with suppress(DecodeError):
                event = Event.FromString(data[:length])
            is_used = event and (not start or any(_number(each) is not None for each in event.summary.value))
            event = event if is_used and _TAIL.pack(masked_crc32c(data[:length])) == data[length:] else None
        yield (start := end), event


def scalars(event: Any) -> Iterator[Scalar]:
    for each in event.summary.value if event and 0 <= event.step < 2**62 else ():
        value = _number(each)
        if value is not None and (each.tag, value) != ("hp_metric", -1):  # Lightning's placeholder
            yield Scalar(each.tag, event.step, float(str(value)), event.wall_time)  # 0.1, and not 0.10000000149


def _number(summary: Any) -> Any:
    if summary.HasField("simple_value"):
        return np.float32(summary.simple_value)
    tensor = summary.tensor
    is_scalar = summary.metadata.plugin_data.plugin_name in ("scalars", "")
    if not (is_scalar and tensor.dtype in _TENSORS and all(each.size == 1 for each in tensor.tensor_shape.dim)):
        return None
    layout, field = _TENSORS[tensor.dtype]
    values = np.array(getattr(tensor, field)).astype("<u2" if field == "half_val" else layout)
    packed = tensor.tensor_content or values.tobytes()
    return np.frombuffer(packed, layout)[0] if len(packed) == np.dtype(layout).itemsize else None
