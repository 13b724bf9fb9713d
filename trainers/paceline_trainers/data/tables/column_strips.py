"""Cuts a wide table into strips of columns, each of which is read as a table of its own.

DuckDB's time for one query grows with the square of its columns, and its memory by about 100 kB for each.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

STRIP_COLUMNS = 250
MAX_ROW_CHARACTERS = 1 << 26

UNCLOSED_QUOTE = "has a quote that is not closed, or text after a closing quote"


def strips_of(fields: Sequence[str]) -> list[Sequence[str]]:
    """Of nearly equal widths, so that none is a single column, in which a gap would look like an empty line."""
    count = -(-len(fields) // STRIP_COLUMNS)
    edges = [len(fields) * strip // count for strip in range(count + 1)]
    return [fields[start:stop] for start, stop in itertools.pairwise(edges)]


def cut_text(text: Path, separator: str, widths: Sequence[int], place: Callable[[int], str]) -> list[Path]:
    """A CSV file for each strip. Cells keep their quotes and rows their numbers, so DuckDB still interprets them."""
    if len(widths) == 1:
        return [text]
    paths = [text.with_stem(f"strip-{number}") for number in range(len(widths))]
    starts = list(itertools.accumulate(widths[:-1], initial=0))
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("w", encoding="utf-8", newline="")) for path in paths]
        rows = _rows(stack.enter_context(text.open(encoding="utf-8", newline="\n")), separator)
        for line, cells in enumerate(rows, start=1):
            if cells is None:
                raise ValueError(f"{place(line)} {UNCLOSED_QUOTE}")
            if len(cells) < sum(widths) and cells != [""]:
                raise ValueError(f"{place(line)} has fewer cells than the header's {sum(widths)}")
            for file, (start, stop) in zip(files, itertools.pairwise([*starts, len(cells)]), strict=True):
                file.write(separator.join(cells[start:stop]) + "\n")
    text.unlink()
    return paths


def _rows(lines: IO[str], separator: str) -> Iterator[list[str] | None]:
    """Each row's cells as they are written. None for a row whose last quote is never closed."""
    mark = re.escape(separator)
    # A cell is quoted only if the quote comes first, or after one space. A line break within the quotes is its own.
    opened = ' ?"(?:[^"]|"")*+'
    cell = re.compile(f'{mark}((?:{opened}")?+[^{mark}]*)')
    still_open = re.compile(f'(?:(?:{opened}"|(?! ?"))[^{mark}]*+{mark})*+{opened}')
    for line in lines:
        if '"' not in line:
            yield line.removesuffix("\n").split(separator)
            continue
        parts, size, is_open = [line], len(line), still_open.fullmatch(line)
        while is_open and size < MAX_ROW_CHARACTERS and (more := lines.readline()):
            parts.append(more)
            size, is_open = size + len(more), still_open.fullmatch(f'"{more}')
        yield None if is_open else cell.findall(separator + "".join(parts).removesuffix("\n"))
