"""Decoded rows, as Arrow holds them: a column may have numbers, tensors, bytes, or lists of any length."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.engine import Batch

Records: TypeAlias = pa.RecordBatch
KEPT = "kept"
"""A column of booleans that a decoder may add. A row that it marks false is not trained on."""


def records_of(columns: Mapping[str, Any]) -> Records:
    """Each column is an Arrow array, or a NumPy array with any number of dimensions."""
    return pa.record_batch({name: _column(each) for name, each in columns.items()})


def _column(values: Any) -> Any:
    if isinstance(values, np.ndarray) and values.ndim > 1:
        return pa.FixedShapeTensorArray.from_numpy_ndarray(values.ravel().reshape(values.shape))  # with C's strides
    return values


def array_of(column: Any) -> NumpyArray:
    """Of a column of numbers or tensors. It may be read-only."""
    is_tensor = isinstance(column, pa.FixedShapeTensorArray)
    return np.asarray(column.to_numpy_ndarray() if is_tensor else column.to_numpy(zero_copy_only=False))


def batch_of(records: Records) -> Batch:
    """Of records that hold only numbers and tensors."""
    names = (name for name in records.schema.names if name != KEPT)
    return Batch({name: torch.from_numpy(array_of(records[name]).copy()) for name in names})


def serialized(records: Records) -> Any:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), records.schema) as writer:
        writer.write_batch(records)
    return sink.getvalue()


def deserialized(buffer: Any) -> Records:
    """It copies nothing."""
    return pa.ipc.open_stream(buffer).read_next_batch()
