"""Writes the sheet of an Excel workbook that holds the table as text, to be read by the same rules as any other."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from paceline.errors import unknown
from paceline.formats.files.archives import ZIP, members, open_zip
from paceline.formats.files.isolation import Allowance, isolated
from paceline.formats.files.streams import BLOCK_BYTES, ExpansionError, Opener, TooLongError, gunzipped, naming, peek
from paceline.formats.limits import Limits
from paceline.formats.tables.columns import column_finder
from paceline.formats.tables.headers import TableFormat

XLS = b"\xd0\xcf\x11\xe0"
"""How a workbook of Excel 2003 and earlier begins."""
MAX_CELLS = 100_000_000
"""Of a sheet, which is read whole."""
TEXT_BYTES, TEXT_RATIO = 32 << 20, 100
"""Cells may repeat the workbook's shared strings up to this many bytes, and so many more for each byte of the file."""

_PLACE = re.compile(rb'\br=["\']([A-Z]{1,3})(\d{1,20})["\']')
_STRING_END = re.compile(rb"</(?:\w{1,20}:)?si>|<(?:\w{1,20}:)?si/>")
_STRING_USE = re.compile(rb'\bt=["\']s["\'][^<>]{0,200}>\s{0,200}<(?:\w{1,20}:)?v>(\d{1,20})<')


def is_workbook(names: list[str]) -> bool:
    return "xl/workbook.xml" in names


def convert_sheet(file: str, stream: IO[bytes], target: Path, limits: Limits, form: TableFormat) -> None:
    """`write_sheet` in a child process, whose allowance follows from the size of the file."""
    size = stream.seek(0, io.SEEK_END)
    allowance = Allowance((512 << 20) + 400 * size, 60 + size // 10_000, limits.max_expanded_bytes)
    options: dict[str, Any] = {"target": str(target), "limits": limits.model_dump(), "form": form.model_dump()}
    isolated(_convert, [file], lambda _: stream, allowance, **options)


def _convert(names: list[str], open_file: Opener, target: str, limits: dict[str, Any], form: dict[str, Any]) -> None:
    with naming(names[0]), Path(target).open("wb") as text:
        write_sheet(names[0], gunzipped(open_file(names[0])), text, Limits(**limits), MAX_CELLS, TableFormat(**form))


def _choose_sheet(workbook: CalamineWorkbook, form: TableFormat) -> CalamineSheet:
    if form.sheet and (name := column_finder(workbook.sheet_names)(form.sheet)):
        return workbook.get_sheet_by_name(name)
    sheets = [sheet for sheet in map(workbook.get_sheet_by_name, workbook.sheet_names) if sheet.height > 1]
    tables = [sheet for sheet in sheets if sheet.width > 1] or sheets
    if form.known:  # a file to predict for need not be laid out as the training file was
        tables = [sheet for sheet in tables if any(map(form.is_header, _first_rows(sheet)))] or tables
    if form.sheet and not (form.known and len(tables) == 1):
        raise ValueError(f"for data.sheet, it has {unknown('sheet', form.sheet, workbook.sheet_names)}")
    if len(tables) != 1:
        names = ", ".join(f'"{sheet.name}"' for sheet in tables)
        raise ValueError(f"it has tables on the sheets {names}; name one in data.sheet" if tables else "it is empty")
    return tables[0]


def _first_rows(sheet: CalamineSheet) -> list[list[str]]:
    return [list(map(str, row)) for row in sheet.to_python(nrows=20)]


def write_sheet(
    file: str, stream: IO[bytes], target: IO[bytes], limits: Limits, max_cells: int, form: TableFormat
) -> None:
    if peek(stream).startswith(ZIP):  # an xls sheet has at most 65,536 rows of 256 cells
        with open_zip(stream, limits) as archive:
            _check_extent(file, archive, members(archive, limits), max_cells)
    stream.seek(0)
    with naming(file, CalamineError):
        sheet = _choose_sheet(CalamineWorkbook.from_filelike(stream), form)
    text = io.TextIOWrapper(target, "utf-8-sig", newline="")
    writer = csv.writer(text, delimiter="\t")
    for row in sheet.to_python(skip_empty_area=False):
        writer.writerow(int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row)
    text.detach()


def _check_extent(file: str, archive: zipfile.ZipFile, entries: dict[str, zipfile.ZipInfo], max_cells: int) -> None:
    """calamine lays a sheet out whole, up to its farthest cell, and gives each cell its own copy of a shared string."""
    too_large = TooLongError(f"it spans more than {max_cells:,} cells; save the table as CSV")
    if sum(entry.file_size for entry in entries.values()) > 50 * max_cells:
        raise too_large
    parts = {name.lower(): entry for name, entry in entries.items() if name.lower().endswith(".xml")}
    strings = parts.pop("xl/sharedstrings.xml", None)
    lengths = list(_string_lengths(_pieces(archive, strings, b"<"))) if strings else []
    text, most_text = 0, TEXT_BYTES + TEXT_RATIO * sum(entry.compress_size for entry in entries.values())
    for entry in parts.values():
        rows = columns = 0
        for piece in _pieces(archive, entry, b"<c "):
            uses = Counter(map(int, _STRING_USE.findall(piece)))
            if (text := text + sum(lengths[at] * n for at, n in uses.items() if at < len(lengths))) > most_text:
                raise ExpansionError(
                    f"{file} cannot be read: its cells repeat more than {most_text:,} bytes of text, "
                    "which is the limit for a workbook of its size; save the table as CSV"
                )
            if cells := _PLACE.findall(piece):
                widest = max((letters for letters, _ in cells), key=lambda letters: (len(letters), letters))
                columns = max(columns, sum(26**at * (code - 64) for at, code in enumerate(reversed(widest))))
                rows = max(rows, *(int(number) for _, number in cells))
        if rows * columns > max_cells:
            raise too_large


def _pieces(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, tag: bytes) -> Iterator[bytes]:
    """An entry's XML in blocks, each cut just before a `tag` if it has one."""
    with archive.open(entry) as xml:
        rest = b""
        while block := xml.read(BLOCK_BYTES // 8):
            head, found, tail = block.rpartition(tag)
            yield rest + (head if found else block)
            rest = found + tail if found else b""
        yield rest


def _string_lengths(pieces: Iterator[bytes]) -> Iterator[int]:
    """Of each shared string, with its markup."""
    begun = 0
    for piece in pieces:
        *ended, rest = _STRING_END.split(piece)
        for string in ended:
            yield begun + len(string)
            begun = 0
        begun += len(rest)
