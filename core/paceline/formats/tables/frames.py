"""Tells pandas and Polars frames, and takes their columns out. Neither library is a dependency."""

import sys
from typing import Any


def is_from(library: str, value: object) -> bool:
    # Whoever has a frame has already imported its library.
    module = sys.modules.get(library)
    return any(isinstance(value, getattr(module, name, ())) for name in ("DataFrame", "LazyFrame"))


def is_frame(value: object) -> bool:
    return is_from("pandas", value) or is_from("polars", value)


def pandas_columns(frame: Any) -> list[tuple[str, Any]]:
    """Each column with its name, after the levels of the index that are more than row numbers."""
    return [*_index_columns(frame), *((_flat(name), column) for name, column in frame.items())]


def frame_columns(frame: Any) -> dict[str, Any]:
    if is_from("pandas", frame):
        return dict(pandas_columns(frame))
    return {column.name: column.to_list() for column in frame.lazy().collect()}


def frame_like(frame: Any, columns: dict[str, Any]) -> Any:
    """A frame of the same library, and with the same index, that has these columns."""
    if is_from("pandas", frame):
        arrays = {name: getattr(column, "array", column) for name, column in columns.items()}
        return sys.modules["pandas"].DataFrame(arrays, index=frame.index)
    return sys.modules["polars"].DataFrame(columns)


def _flat(name: object) -> str:
    """A name from several levels of columns, such as `price_mean`."""
    return "_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name)


def _index_columns(frame: Any) -> list[tuple[str, Any]]:
    """The index's levels, except row numbers and copies of a column."""
    columns = []
    for number, name in enumerate(frame.index.names):
        level = frame.index.get_level_values(number).to_series()
        is_copy = name in frame.columns and level.array.equals(getattr(frame[name], "array", None))
        if not is_copy and (name is not None or level.dtype.kind not in "iu"):
            unnamed = "index" if frame.index.nlevels == 1 else f"level_{number}"
            columns.append((unnamed if name is None else _flat(name), level))
    return columns
