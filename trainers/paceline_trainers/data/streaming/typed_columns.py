"""A short cut for blocks of Parquet: the columns whose own types say what the reader of tables would find in them."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from paceline.formats.tables.columns import column_finder
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.tables.cells import numbers_among
from paceline_trainers.data.tables.column_types import Column
from paceline_trainers.data.tables.options import TableOptions
from paceline_trainers.data.tables.table import Table

_YEARS = (-30_610_224_000, 253_402_300_800)
"""The years 1000 to 9999, in seconds."""

Typed = dict[str, NumpyArray]
"""By name, the values of columns and of the places in their lists."""


def typed_columns(rows: pa.Table, like: Table, options: TableOptions) -> Typed:
    """Those that hold plain numbers, dates or lists, as they do in the sample `like`."""
    find, found = column_finder(like.columns), Typed()
    as_written = set(map(find, options.verbatim))
    for name, cells in zip(rows.column_names, rows.columns, strict=True):
        column = like.columns.get(name)
        if not column or column.problem or column.notation or column.writing.sign or column.writing.serial:
            continue
        if name in as_written:
            continue
        if column.kind == "number" and _is_number(cells.type):
            if not np.isinf(values := _doubles(cells)).any():
                missing = numbers_among(options.missing)
                found[name] = np.where(np.isin(values, missing), np.nan, values) if missing else values
        elif not options.missing:
            found |= _dates(cells, column) if column.kind == "date" else _lists(cells, column)
    return found


def with_typed(table: Table, typed: Typed, like: Table) -> Table:
    """`table` has the other columns."""
    values = np.empty((len(table.values), len(table.columns) + len(typed)))
    values[:, : len(table.columns)] = table.values
    values[:, len(table.columns) :] = np.array(list(typed.values())).T.reshape(len(values), -1)
    return replace(table, columns=table.columns | {name: like.columns[name] for name in typed}, values=values)


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64()))


def _doubles(cells: Any) -> NumpyArray:
    return np.asarray(cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))


def _dates(cells: Any, column: Column) -> Typed:
    if not (pa.types.is_date32(cells.type) or (pa.types.is_timestamp(cells.type) and cells.type.tz in (None, "UTC"))):
        return {}
    try:
        seconds = _doubles(cells.cast(pa.timestamp("us")).cast(pa.int64())) / 1e6
    except pa.ArrowInvalid:  # it has parts of a microsecond
        return {}
    return {} if ((seconds < _YEARS[0]) | (seconds >= _YEARS[1])).any() else {column.name: seconds}


def _lists(cells: Any, column: Column) -> Typed:
    are_lists = isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if not (column.kind == "list" and are_lists and _is_number(cells.type.value_type)):
        return {}
    lists = cells.combine_chunks()
    lengths, numbers = lists.value_lengths().fill_null(0).to_numpy(), lists.flatten()
    # The reader takes a list from its text, in which the float32 0.1 is 0.1.
    numbers = _doubles(numbers.cast(pa.string()) if numbers.type == pa.float32() else numbers)
    if lengths.max() > len(column.members) or np.isinf(numbers).any():
        return {}
    places = np.full((len(lists), len(column.members)), np.nan)
    places[np.arange(len(column.members)) < lengths[:, None]] = numbers
    return {column.name: np.full(len(lists), np.nan), **dict(zip(column.members, places.T, strict=True))}
