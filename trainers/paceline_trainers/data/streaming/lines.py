"""JSON Lines, whose blocks are runs of lines. Each line has a place in the order, and an empty one is dropped."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from paceline.formats.files.ranged import ListedFile, RangedFiles
from paceline.formats.files.streams import BLOCK_BYTES, DataError, gunzipped, naming
from paceline.formats.limits import Limits
from paceline.formats.tables.json_rows import MAX_LINE_CHARACTERS, keys_of
from paceline.formats.tables.opening import partition_of
from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.streaming.blocks import THREADS
from paceline_trainers.data.streaming.index import Block, Index, scan_files
from paceline_trainers.data.streaming.parquet import table_numbers
from paceline_trainers.data.streaming.stream import Picks, StreamFormat

MAX_UNPACKED_BYTES = 1 << 30
"""A compressed file can only be read whole, and so is one block."""
PIECE = "rows.jsonl"
_SPACE = b" \t\r\n\x1a\xef\xbb\xbf"
_EMPTY = re.compile(rb"(?m)^[ \t\r\x1a\xef\xbb\xbf]*(\{\s*\})?[ \t\r]*$")
_BLANK = re.compile(rb"\n[ \t\r\x1a\xef\xbb\xbf]*(?=\n)")


def scan(files: RangedFiles, block_bytes: int, extra: dict[str, Any]) -> Iterator[Block]:
    """It reads each file once, to count its lines, and those that are blank in each block."""
    blank = extra["blank"] = Counter[str]()

    def blocks(number: int, file: ListedFile) -> Iterator[Block]:
        with naming(file.name), files.open(file, BLOCK_BYTES) as stored:
            is_packed = (stream := gunzipped(stored)) is not stored
            start = first = 0
            while text := stream.read(block_bytes):
                text += b"" if text.endswith(b"\n") else stream.readline(4 * MAX_LINE_CHARACTERS)
                if not start and (b"\0" in text[:4] or text.lstrip(_SPACE).startswith(b"[")):
                    raise ValueError("to be streamed, it must be in UTF-8, with one object on each line")
                if not text.endswith(b"\n") and stream.read(1):
                    raise ValueError(f"it has a line of over {MAX_LINE_CHARACTERS:,} characters")
                lines = b"\n" + (text.removesuffix(b"\n") if is_packed else text.rstrip(_SPACE)) + b"\n"
                if count := len(_BLANK.findall(lines)):
                    blank[f"{number} {0 if is_packed else start}"] += count
                if not is_packed and text.strip(_SPACE):
                    yield Block(number, start, start + len(text), first, text.rstrip(_SPACE).count(b"\n") + 1)
                start, first = start + len(text), first + text.count(b"\n") + (not text.endswith(b"\n"))
                if is_packed and start > MAX_UNPACKED_BYTES:
                    raise ValueError(f"it holds over {MAX_UNPACKED_BYTES:,} bytes; to stream it, unpack it or split it")
            if is_packed:
                yield Block(number, 0, file.size, 0, first)

    return scan_files(files, table_numbers(files), blocks)


def blank_lines(index: Index) -> NumpyArray:
    """How many each block has."""
    blank, blocks = index.extra.get("blank"), map(index.__getitem__, range(len(index)))
    return np.array([blank.get(f"{each.file} {each.start}", 0) for each in blocks] if blank else [0] * len(index))


def is_blank(line: bytes) -> bool:
    return not line.strip(_SPACE)


def read_block(files: RangedFiles, block: Block) -> list[bytes]:
    """Its lines, of which some may be empty."""
    file = files.listing[block.file]
    with naming(file.name):
        return gunzipped(io.BytesIO(files.read(file, block.start, block.stop))).read().split(b"\n")[: block.rows]


def keys_in(name: str, lines: Sequence[bytes], first: int, limits: Limits) -> list[str]:
    """Of these lines of a file, before which `first` others come. The error for a line that is no row names it."""
    with naming(name):
        text = io.TextIOWrapper(io.BytesIO(b"\n".join(lines)), "utf-8", "surrogateescape", newline="\n")
        return keys_of(name, text, limits, first)


def write_lines(lines: Sequence[bytes], keys: Sequence[str], path: Path) -> None:
    """An empty line becomes a row with a gap for each key. The reader of tables leaves out those at the end."""
    gaps = json.dumps(dict.fromkeys(keys)).encode()
    path.write_bytes(_EMPTY.sub(lambda _: gaps, b"\n".join(lines)))


def with_folders(name: str, lines: list[bytes]) -> list[bytes]:
    """The columns that stand in a file's folders, as in `year=2024`, go into each of its rows."""
    if not (columns := partition_of(name)):
        return lines
    start = json.dumps(columns).encode()[:-1] + b","
    return [line if _EMPTY.fullmatch(line) else line.replace(b"{", start, 1) for line in lines]


def _write(files: RangedFiles, picks: Picks, folder: Path, limits: Limits) -> Sequence[str]:
    def pick(block: Block, rows: list[int]) -> tuple[list[bytes], list[str]]:
        name = files.listing[block.file].name
        lines = with_folders(name, read_block(files, block))
        picked = [lines[row] for row in rows]
        try:
            return picked, keys_in(name, picked, 0, limits)
        except DataError:
            keys_in(name, lines, block.first, limits)
            raise

    with ThreadPoolExecutor(THREADS, "sample") as pool:
        found = list(pool.map(lambda each: pick(each[0], each[1].tolist()), picks))
    keys = dict.fromkeys(key for _, keys in found for key in keys)
    write_lines([line for lines, _ in found for line in lines], list(keys), folder / PIECE)
    return [PIECE]


JSON_LINES = StreamFormat("jsonl", scan, _write, unit="line")
