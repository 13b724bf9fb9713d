"""A streamed table. Each block is read as a validation set is: by the one reader of tables, like the sample."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from paceline.formats.files.ranged import RangedFiles
from paceline.formats.files.streams import DataError
from paceline.formats.roles import choose_columns
from paceline.formats.tables.columns import column_finder
from paceline.spec import JobSpec
from paceline_trainers.data.cache import Location, NumpyArray
from paceline_trainers.data.labels import encode_targets
from paceline_trainers.data.loading import DataContext
from paceline_trainers.data.reading import Reading
from paceline_trainers.data.streaming import lines, parquet
from paceline_trainers.data.streaming.index import Block
from paceline_trainers.data.streaming.records import KEPT, Records, records_of
from paceline_trainers.data.streaming.stream import Stream
from paceline_trainers.data.streaming.withholding import Sides, TableTies
from paceline_trainers.data.tables.features import TableInputs
from paceline_trainers.data.tables.options import TableOptions, table_options
from paceline_trainers.data.tables.selection import choose_features
from paceline_trainers.data.tables.table import Table, read_table
from paceline_trainers.data.tables.targets import NoTargetError, read_target
from paceline_trainers.data.targets import Target

VIEWS = ("inputs", "second")
CLUSTERED = 0.02
"""Windows are too narrow if this share of the sample has a class or a category that only one block has."""
ROWS_A_CLASS = 20
"""A target of numbers with fewer rows than this for each value is not taken for sorted classes."""


def is_clustered(spec: JobSpec, sample: Location, blocks: NumpyArray, context: DataContext) -> bool:
    """Whether the table is so sorted that a window lacks some classes or categories. `blocks` has each row's."""
    table = read_table(sample, table_options(spec.data, context.rules), context.alive)
    names, used, targets = [name for name, each in table.columns.items() if not each.within], list[str](), list[str]()
    for view in spec.data.by_view():
        chosen = choose_columns(names, view, "train", spec.trainer.labels)
        with suppress(DataError):  # its only feature may be prose, which is found later
            features = choose_features(table, chosen, grouped=bool(view.split and view.split.group))[0]
            used += [name for name in features if table.columns[name].kind == "category"]
        targets = chosen.targets if spec.trainer.labels != "partial" else []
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
        self._fitted: list[TableInputs] = [fitted for _, fitted in views]
        self._ties = TableTies.of(sides, self._fitted[0], lambda ties: read_table(sample, self._options(0, ties)))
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
                parquet.write_table(rows, path := Path(folder, "rows"))
                return self._records(replace(location, files={parquet.piece_name(files, block): path}), block.rows)
            found = lines.with_folders(name, lines.read_block(files, block))
            keys = [name for name, each in self._table.columns.items() if not each.within]
            lines.write_lines([*found, b""], keys, path := Path(folder, "rows"))
            try:
                return self._records(replace(location, files={lines.PIECE: path}), block.rows)
            except DataError:
                lines.keys_in(name, found, block.first, location.limits)
                raise

    def _options(self, view: int, ties: TableTies) -> TableOptions:
        fitted, is_number = self._fitted[view], bool(self._target and self._target.task == "regression")
        options = fitted.reading([*([] if is_number else self._targets), *ties.verbatim], every_row=True)
        for name in filter(None, map(column_finder(self._table.columns), ties.columns)):
            if (column := self._table.columns[name]).kind in ("date", "number") and not column.notation:
                options.kinds.setdefault(name, column.kind)
                options.hints |= {name: column.hint} if column.kind == "date" and column.hint else {}
        return options

    def _records(self, location: Location, rows: int) -> Records:
        tables = [read_table(location, self._options(view, self._ties)) for view in range(len(self._fitted))]
        columns: dict[str, Any] = {}
        for name, fitted, table in zip(VIEWS, self._fitted, tables, strict=False):
            columns |= self.inputs(name, fitted, table)
        table = tables[0]
        kept = ~self._ties.withheld(table)
        if self._target:
            columns["targets"], known = self._encoded_targets(table, self._target)
            kept &= known
        elif self._stream.form is lines.JSON_LINES:
            kept &= ~np.isnan(table.values).all(1)
        # The reader leaves out the empty rows at the end.
        records = records_of(columns).take(np.arange(rows).clip(max=len(kept) - 1))
        return records.append_column(KEPT, pa.array(np.pad(kept, (0, rows - len(kept)))))

    def _encoded_targets(self, table: Table, target: Target) -> tuple[NumpyArray, NumpyArray]:
        """With whether each row has one."""
        names, rows = [column_finder(table.columns)(name) or name for name in self._targets], len(table.values)
        try:
            most, numbers = self._sample.limits.max_categories, target.task == "regression"
            found = read_target(table, names, target.separator, False, most, numbers)
        except NoTargetError:
            shape = () if target.task == "classification" else (target.outputs,)
            return np.zeros((rows, *shape), np.float32 if shape else np.int64), np.full(rows, bool(target.separator))
        encoded = encode_targets(self._spec, target, found, rows)
        assert encoded is not None
        return encoded.numpy(), np.ones(rows, bool) if found.rows is None else np.isin(np.arange(rows), found.rows)
