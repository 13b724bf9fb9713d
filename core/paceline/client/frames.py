"""pandas and Polars frames as Parquet files. Neither library is a dependency, and neither needs pyarrow here."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any, Protocol

from paceline.errors import PacelineError
from paceline.formats.files.digests import file_sha256
from paceline.formats.tables.frames import is_from, pandas_columns

CATEGORIES_KEY = "paceline.categories"
"""In the file's metadata, the categorical columns as a JSON list. Parquet's own types do not mark them."""


class DataFrame(Protocol):
    """A pandas DataFrame, or a Polars DataFrame or LazyFrame."""

    @property
    def dtypes(self) -> Any: ...


def write_frame(frame: Any, folder: Path) -> Path:
    """The file is named after its bytes, so that two different frames never become versions of one dataset."""
    path = folder / "frame.parquet"
    (_write_pandas if is_from("pandas", frame) else _write_polars)(frame, path)
    return path.replace(folder / f"frame-{file_sha256(path)[:8]}.parquet")


def _check_names(names: list[str]) -> None:
    if not names:
        raise PacelineError("the frame has no columns")
    if repeated := [name for name, count in Counter(name.lower() for name in names).items() if count > 1]:
        raise PacelineError(f'two columns of the frame are called "{repeated[0]}", ignoring case; rename one')


def _write_polars(frame: Any, path: Path) -> None:
    polars = sys.modules["polars"]
    schema = frame.collect_schema()
    _check_names(schema.names())
    if objects := [name for name, dtype in schema.items() if dtype == polars.Object]:
        raise PacelineError(f'the column "{objects[0]}" holds Python objects; convert or drop it')
    categories = [name for name, dtype in schema.items() if dtype in (polars.Categorical, polars.Enum)]
    seconds = polars.col(polars.Duration).dt.total_microseconds() / 1e6
    frame.lazy().with_columns(seconds).collect().write_parquet(path, metadata={CATEGORIES_KEY: json.dumps(categories)})


def _write_pandas(frame: Any, path: Path) -> None:
    import duckdb

    columns = pandas_columns(frame)
    _check_names([name for name, _ in columns])
    table = sys.modules["pandas"].DataFrame({name: _storable(name, column) for name, column in columns}, copy=False)
    categories = [name for name, column in columns if column.dtype.name == "category"]
    quoted = [text.replace("'", "''") for text in (str(path), json.dumps(categories))]
    try:
        # The type of a column of objects comes from all its rows. With one thread, a frame always gives the same bytes.
        with duckdb.connect(config={"pandas_analyze_sample": max(1, len(table)), "threads": 1}) as connection:
            connection.register("frame", table)
            metadata = f"KV_METADATA {{'{CATEGORIES_KEY}': '{quoted[1]}'}}"
            connection.execute(f"COPY frame TO '{quoted[0]}' (FORMAT parquet, {metadata})")
    except duckdb.Error as error:
        raise PacelineError(f"the frame cannot be written as Parquet: {str(error).splitlines()[0]}") from None


def _storable(name: str, column: Any) -> Any:
    """The column, in a type that DuckDB reads and the service understands."""
    column, family = column.reset_index(drop=True), column.dtype.name.partition("[")[0]
    if column.dtype.kind == "c":
        raise PacelineError(f'the column "{name}" holds complex numbers; split or drop it')
    if column.dtype.kind == "m":
        return column.dt.total_seconds()
    if family == "Sparse":
        return column.sparse.to_dense()
    if family == "period":
        return column.dt.to_timestamp()
    if family == "interval":
        return _storable(name, column.astype("category"))
    if family == "category":  # or whole numbers with a gap among them would become 1.0 and 2.0
        labels = column.cat.categories.astype(str).to_series()
        return labels.reset_index(drop=True).reindex(column.cat.codes).reset_index(drop=True).astype(object)
    return column.astype(object) if family == "str" else column  # older releases of DuckDB do not know `str`
