"""Writes CSV in which text stays text, and numbers stay numbers, when a spreadsheet opens it."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def _cell(value: object) -> object:
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value


def write_csv(file: IO[str], rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file).writerows(map(_cell, row) for row in rows)


def write_columns(path: Path, columns: Mapping[str, Iterable[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, [list(columns)])
        write_csv(file, zip(*columns.values(), strict=True))


def metrics_csv(epochs: Sequence[Mapping[str, Any]]) -> str:
    names = sorted({name for epoch in epochs for name in epoch["values"]})
    rows = ([epoch["epoch"], epoch["step"], epoch["seconds"], *map(epoch["values"].get, names)] for epoch in epochs)
    text = io.StringIO()
    write_csv(text, [["epoch", "step", "seconds", *names], *rows])
    return text.getvalue()
