"""A streamed table. Each block is read as a validation set is: by the one reader of tables, like the sample."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from paceline.formats.files.ranged import RangedFiles
from paceline.formats.files.streams import DataError
from paceline.formats.roles import choose_columns
from paceline.formats.tables.columns import column_finder
from paceline.formats.tables.opening import partition_of
from paceline.spec import JobSpec
from paceline_trainers.data.cache import Location, NumpyArray
from paceline_trainers.data.labels import encode_targets
from paceline_trainers.data.loading import DataContext
from paceline_trainers.data.reading import Reading
from paceline_trainers.data.streaming import lines, parquet
from paceline_trainers.data.streaming.index import Block
from paceline_trainers.data.streaming.records import KEPT, Records, records_of
from paceline_trainers.data.streaming.stream import Stream
from paceline_trainers.data.streaming.typed_columns import typed_columns, with_typed
from paceline_trainers.data.streaming.withholding import Sides, TableTies
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.data.tables.options import TableOptions, table_options
from paceline_trainers.data.tables.table import Readers, Table, read_table
from paceline_trainers.data.tables.targets import NoTargetError, read_target
from paceline_trainers.data.targets import FEW_VALUES, Target

VIEWS = ("inputs", "second")
CLUSTERED = 0.02
"""Windows are too narrow if this share of the sample has a class or a category that only one block has."""
RARE = 0.1
"""Of the rows of the average class."""
ROWS_A_CLASS = 20
"""A target of numbers with fewer rows than this for each value is not taken for sorted classes."""


def is_clustered(spec: JobSpec, sample: Location, blocks: NumpyArray, context: DataContext) -> bool:
    """Whether the table is so sorted that a window lacks some classes or categories. `blocks` has each row's."""
    table = read_table(sample, table_options(spec.data, context.rules), context.alive)
    names = [name for name, each in table.columns.items() if not each.within]
    views = [choose_columns(names, view, "train", spec.trainer.labels) for view in spec.data.by_view()]
    targets = views[0].targets if spec.trainer.labels != "partial" else []
    unused = {*views[0].ignore, *views[0].targets, views[0].split}
    used = [name for view in views for name in (names if view.with_the_rest else view.features) if name not in unused]
    used = [name for name in used if table.columns[name].kind == "category"]
    for name in (*targets, *used):
        values = np.array(table.values[:, table.positions[name]])
        known = ~np.isnan(values)
        distinct, codes = np.unique(values[known], return_inverse=True)
        if len(distinct) == 1 and [name] == targets:
            return True
        if not len(distinct) or len(distinct) * ROWS_A_CLASS > known.sum() or (distinct % 1).any():
            continue
        first, last = np.full(len(distinct), np.inf), np.zeros(len(distinct))
        np.minimum.at(first, codes, blocks[: len(known)][known])
        np.maximum.at(last, codes, blocks[: len(known)][known])
        if (first == last)[codes].mean() > CLUSTERED:
            return True
    return False


def has_rare_class(spec: JobSpec, sample: Location, context: DataContext) -> bool:
    table = read_table(sample, table_options(spec.data, context.rules), context.alive)
    names = [name for name, each in table.columns.items() if not each.within]
    for name in choose_columns(names, spec.data.by_view()[0], "train", spec.trainer.labels).targets:
        values = np.array(table.values[:, table.positions[name]])
        counts = np.unique(values[~np.isnan(values)], return_counts=True)[1]
        if 0 < len(counts) <= FEW_VALUES and (len(counts) == 1 or counts.min() < RARE * counts.mean()):
            return spec.trainer.labels != "partial"
    return False


class TableBlocks:
    """Decodes blocks into the rows that the fitted encoders take, with their targets."""

    def __init__(
        self,
        spec: JobSpec,
        stream: Stream,
        sample: Location,
        views: Sequence[tuple[Reading, Any]],
        target: Target | None,
        sides: Sides,
    ) -> None:
        reading, table = views[0][0], views[0][0].inputs
        assert isinstance(table, Table)
        self._spec, self._stream, self._sample, self._table = spec, stream, sample, table
        self._target = target if spec.trainer.labels != "partial" else None  # only a probe reads those, in the sample
        self._targets = reading.target_names if self._target else []
        self._are_numbers = not (target and any(isinstance(label, str) for label in target.classes))
        # As the files spell them, which the table's own names may not.
        text = sample.files[lines.PIECE].read_bytes() if lines.PIECE in sample.files else b""
        self._keys = lines.keys_in(sample.name, [text], 0, sample.limits)
        self._readers = Readers(sample.cache)
        self._fitted: list[TableInputs] = [fitted for _, fitted in views]
        self._ties = TableTies.of(sides, self._fitted[0], self._read_sample)
        used = [*(name for each in self._fitted for name in each.columns), *self._targets, *self._ties.columns]
        self._used = set(map(column_finder(table.columns), used))
        self.key = [
            [each.model_dump() for each in self._fitted],
            self._target and self._target.model_dump(),
            [str(sample.cache), sides.held_out.tolist(), sides.split.model_dump()],
        ]

    def inputs(self, name: str, fitted: TableInputs, table: Table) -> dict[str, Any]:
        """A view's columns of the records."""
        values, picker = fitted.conform(table)
        return {name: picker(values).numpy()}

    def __call__(self, files: RangedFiles, block: Block) -> Records:
        with tempfile.TemporaryDirectory(dir=self._sample.cache) as folder:
            name = files.listing[block.file].name
            location = replace(
                self._sample, name=name, cache=Path(folder), place=lambda row: self._stream.place_in(block, row)
            )
            if self._stream.form is parquet.PARQUET:
                rows = parquet.read_block(files, block, self._used.__contains__)
                for key, value in partition_of(name).items():
                    if key in self._used and key not in rows.column_names:
                        rows = rows.append_column(key, pa.repeat(value, len(rows)))
                return self._records(partial(self._read_parquet, rows, location), block.rows)
            found = lines.with_folders(name, lines.read_block(files, block))
            lines.write_lines([*found, b""], self._keys, path := Path(folder, "rows"))
            try:
                return self._records(partial(self._read, replace(location, files={lines.PIECE: path})), block.rows)
            except DataError:
                lines.keys_in(name, found, block.first, location.limits)
                raise

    def _read_sample(self, ties: TableTies) -> Table:
        is_there = set(ties.verbatim) <= set(self._table.options.verbatim)
        return self._table if is_there else read_table(self._sample, self._options(0, ties))

    def _read(self, location: Location, options: TableOptions) -> Table:
        return read_table(location, options, readers=self._readers)

    def _read_parquet(self, rows: pa.Table, location: Location, options: TableOptions) -> Table:
        assert location.place
        typed = typed_columns(rows, self._table, options)
        if others := [name for name in rows.column_names if name not in typed]:
            parquet.write_table(rows.select(others), path := location.cache / "rows")
            return with_typed(self._read(replace(location, files={"rows.parquet": path}), options), typed, self._table)
        empty = Table(location.name, {}, np.empty((len(rows), 0)), options, {}, location.cache, location.place)
        return with_typed(empty, typed, self._table)

    def _options(self, view: int, ties: TableTies) -> TableOptions:
        verbatim = [*([] if self._are_numbers else self._targets), *ties.verbatim]
        options = self._fitted[view].reading(verbatim, every_row=True)
        for name in filter(None, map(column_finder(self._table.columns), ties.columns)):
            if (column := self._table.columns[name]).kind in ("date", "number") and not column.notation:
                options.kinds.setdefault(name, column.kind)
                options.hints |= {name: column.hint} if column.kind == "date" and column.hint else {}
        return options

    def _records(self, read: Callable[[TableOptions], Table], rows: int) -> Records:
        tables = [read(self._options(view, self._ties)) for view in range(len(self._fitted))]
        columns: dict[str, Any] = {}
        for name, fitted, table in zip(VIEWS, self._fitted, tables, strict=False):
            columns |= self.inputs(name, fitted, table)
        if len((table := tables[0]).values) > rows:
            raise DataError(f"{table.file} has more rows than lines; end each line with a line feed")
        kept = ~self._ties.withheld(table)
        if self._target:
            columns["targets"], known = self._encoded_targets(table, self._target)
            kept &= known
        elif self._stream.form is lines.JSON_LINES:
            kept &= ~np.isnan(table.values).all(1)
        # The reader leaves out the empty rows at the end.
        records = records_of(columns)
        records = records if len(kept) == rows else records.take(np.arange(rows).clip(max=len(kept) - 1))
        return records.append_column(KEPT, pa.array(np.pad(kept, (0, rows - len(kept)))))

    def _encoded_targets(self, table: Table, target: Target) -> tuple[NumpyArray, NumpyArray]:
        """With whether each row has one."""
        names, rows = [column_finder(table.columns)(name) or name for name in self._targets], len(table.values)
        try:
            most = self._sample.limits.max_categories
            found = read_target(table, names, target.separator, False, most, self._are_numbers)
        except NoTargetError:
            shape = () if target.task == "classification" else (target.outputs,)
            return np.zeros((rows, *shape), np.float32 if shape else np.int64), np.full(rows, bool(target.separator))
        encoded = encode_targets(self._spec, target, found, rows)
        assert encoded is not None
        return encoded.numpy(), np.ones(rows, bool) if found.rows is None else np.isin(np.arange(rows), found.rows)
