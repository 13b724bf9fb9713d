"""Finds every class of a streamed table, from its target's column alone. The result is stored as an index is."""

import json
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from paceline.formats.files.streams import DataError
from paceline.formats.tables.columns import column_finder
from paceline.formats.tables.opening import partition_of
from paceline_trainers.data.cache import Alive, Decoded, Location, NumpyArray
from paceline_trainers.data.streaming import lines, parquet
from paceline_trainers.data.streaming.block_cache import key_of
from paceline_trainers.data.streaming.index import READERS, stored_once
from paceline_trainers.data.streaming.stream import Stream
from paceline_trainers.data.tables.categories import label_finder
from paceline_trainers.data.tables.cells import spelling
from paceline_trainers.data.tables.options import TableOptions
from paceline_trainers.data.tables.table import read_table
from paceline_trainers.data.tables.targets import read_target
from paceline_trainers.data.targets import MAX_CLASSES, Target, labels_of


def complete(target: Target, stream: Stream, sample: Location, options: TableOptions, alive: Alive) -> None:
    """Add the classes that the sample lacks. `options` are those that a block is read with."""
    name = target.name
    if not (cells := cells_of(stream, name, alive)):
        return
    # A cell that cannot be a class is refused when training meets it, as its row is known then.
    with tempfile.TemporaryDirectory(dir=sample.cache) as folder, suppress(DataError):
        rows = [b"{%b:%b}" % (json.dumps(name).encode(), cell.encode()) for cell, _ in cells]
        lines.write_lines(rows, [name], path := Path(folder, "cells"))
        table = read_table(replace(sample, cache=Path(folder), files={lines.PIECE: path}), options)
        read = read_target(table, [name], target.separator, False, sample.limits.max_categories)
        add_classes(target, read, np.array([count for _, count in cells]))


def add_classes(target: Target, read: Decoded, counts: NumpyArray, exact: bool = False) -> None:
    """`counts` has the rows that each of those that were `read` stands for. `exact` keeps spellings apart."""
    counts = counts[np.arange(len(read.values)) if read.rows is None else read.rows]
    labels: list[Any] = list(read.names) if target.separator else labels_of(read).tolist()
    known, found = dict(zip(target.classes, target.counts, strict=True)), Counter[Any]()
    find = {str(each): 0 for each in known}.get if exact else label_finder(list(map(str, known)))
    for label, count in zip(labels, (counts @ read.values if target.separator else counts).tolist(), strict=True):
        found[label] += count
    new, spelled = Counter[Any](), dict[str, Any]()
    for label, count in found.items():
        if find(str(label)) is None:
            new[label if exact else spelled.setdefault(spelling(str(label)), label)] += count
    if new:
        are_words = any(isinstance(label, str) for label in (*known, *new))
        whole = {str(label) if are_words else label: count for label, count in (known | new).items()}
        target.classes, target.counts = sorted(whole), [whole[label] for label in sorted(whole)]


def cells_of(stream: Stream, name: str, alive: Alive) -> list[tuple[str, int]]:
    """The column's distinct cells in JSON, each with its number of rows. There are none if there are too many."""
    return list(
        json.loads(stored_once(stream.location, f"classes-{key_of(name)}", lambda: _cells(stream, name), alive))
    )


def _cells(stream: Stream, name: str) -> bytes:
    found, index, done = Counter[str](), stream.index, 0
    with ThreadPoolExecutor(READERS, "census") as pool:
        for at in range(0, len(index), 16 * READERS):
            numbers = range(at, min(at + 16 * READERS, len(index)))
            for number, counts in zip(numbers, pool.map(lambda n: _count(stream, n, name), numbers), strict=True):
                found.update(counts)
                stream.files.indexing(done := done + index[number].stop - index[number].start, index.bytes)
            if len(found) > 10 * MAX_CLASSES:
                return b"[]"
    return json.dumps(found.most_common()).encode()


def _count(stream: Stream, number: int, name: str) -> Counter[str]:
    files, block, is_it = stream.files, stream.index[number], column_finder([name])
    for key, value in partition_of(files.listing[block.file].name).items():
        if is_it(key):
            return Counter({json.dumps(value): block.rows})
    if stream.form is lines.JSON_LINES:
        cells = Counter[str]()
        for line in lines.read_block(files, block):
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                cells[json.dumps(json.loads(line)[name])] += 1
        return cells
    table = parquet.read_block(files, block, lambda each: bool(is_it(each)), whole=False)
    if table.num_columns != 1:
        return Counter()
    if pa.types.is_nested(table[0].type):
        return Counter(json.dumps(each, default=str) for each in table[0].to_pylist())
    pairs = table[0].value_counts().to_pylist()
    return Counter({json.dumps(each["values"], default=str): each["counts"] for each in pairs})
