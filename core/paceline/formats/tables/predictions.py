"""Reads the parts that a prediction job wrote. A job's own code may have made them, so a child process does."""

import csv
import io
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any

from paceline.formats.files.isolation import Allowance, isolated
from paceline.formats.files.streams import Opener, naming
from paceline.formats.tables.spreadsheet import write_csv

FOLDER = "predictions"
SHOWN_COLUMNS = 100
SHOWN_CHARACTERS = 1000
BATCH_CELLS = 100_000
BLOCK_CHARACTERS = 1 << 20
ALLOWANCE = Allowance(memory_bytes=2 << 30, cpu_seconds=120, file_bytes=0)


def parts_among(names: Collection[str]) -> list[str]:
    """Of a checkpoint's files, in the order of their rows."""
    return sorted(each for each in names if each.startswith(f"{FOLDER}/") and each.endswith((".csv", ".parquet")))


def first_rows(parts: Collection[str], open_file: Opener, count: int) -> dict[str, Any]:
    """Their first `columns`, the `column_count`, and the `rows` as text that may be cut short."""
    return dict(isolated(_first_rows, parts, open_file, ALLOWANCE, count=count))


def as_csv(parts: Collection[str], open_file: Opener, with_header: bool, write: Callable[[str], object]) -> None:
    """One table, with the text that `paceline predict` would write."""
    isolated(_csv_blocks, parts, open_file, ALLOWANCE, write, with_header=with_header)


def _lines(file: IO[bytes]) -> IO[str]:
    csv.field_size_limit(1 << 28)
    return io.TextIOWrapper(file, "utf-8", newline="")


def _parquet_rows(file: IO[bytes]) -> Iterator[list[Any]]:
    """The header, and then the rows, each time in a list."""
    from pyarrow.parquet import ParquetFile

    table = ParquetFile(file, pre_buffer=False)
    yield [names := table.schema_arrow.names]
    for batch in table.iter_batches(max(1, min(1000, BATCH_CELLS // len(names))), use_threads=False):
        yield list(zip(*(each.to_numpy(zero_copy_only=False) for each in batch.columns), strict=True))


def _first_rows(names: Collection[str], open_file: Opener, count: int) -> dict[str, Any]:
    header, rows = [], list[list[str]]()
    for name in names:
        with naming(name), open_file(name) as file:
            is_csv = name.endswith(".csv")
            found: Iterator[Any] = (
                csv.reader(_lines(file)) if is_csv else itertools.chain.from_iterable(_parquet_rows(file))
            )
            header = next(found)
            rows += map(_shown, itertools.islice(found, count - len(rows)))
        if len(rows) == count:
            break
    return {"columns": _shown(header), "column_count": len(header), "rows": rows}


def _shown(cells: list[Any]) -> list[str]:
    texts = ("" if each is None else str(each) for each in cells[:SHOWN_COLUMNS])
    return [each[:SHOWN_CHARACTERS] + "…" * (len(each) > SHOWN_CHARACTERS) for each in texts]


def _csv_blocks(names: Collection[str], open_file: Opener, with_header: bool) -> Iterator[str]:
    for number, name in enumerate(names):
        skipped = int(bool(number) or not with_header)
        with naming(name), open_file(name) as file:
            if name.endswith(".csv"):  # copied, as a number such as -1e-05 would now be taken for a formula
                text = _lines(file)
                if skipped:
                    next(csv.reader(text))
                yield from _blocks_of(text)
            else:
                for rows in itertools.islice(_parquet_rows(file), skipped, None):
                    write_csv(text := io.StringIO(newline=""), rows)
                    text.seek(0)
                    yield from _blocks_of(text)


def _blocks_of(text: IO[str]) -> Iterator[str]:
    return iter(lambda: text.read(BLOCK_CHARACTERS), "")
