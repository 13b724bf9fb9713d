"""Reads shards of images whole: WebDataset's tars, and Parquet in Hugging Face's layout."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from paceline.formats.files.streams import DataError, gunzipped, naming
from paceline.formats.roles import choose_image
from paceline.formats.rules import Since
from paceline.formats.shards import Sample, ShardLayout, TarSamples, is_metadata, parquet_samples, shard_files
from paceline.spec import DataSpec
from paceline_trainers.data.cache import Alive, Location
from paceline_trainers.data.tables.options import TableOptions
from paceline_trainers.data.tables.table import Table, read_table

ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Samples:
    """The samples of some shards, unpacked into a folder, in the order in which they lie."""

    folder: Path
    layout: ShardLayout

    @staticmethod
    def write(folder: Path, samples: Iterable[Sample], others: Sequence[str], alive: Alive) -> None:
        """`others` is read once the samples have run out."""
        names, paths, ends = [], [], [0]
        with (folder / "images").open("wb") as images, (folder / "fields.jsonl").open("w") as fields:
            for sample in samples:
                names.append(sample.name)
                paths.append(sample.path)
                ends.append(ends[-1] + images.write(sample.image))
                fields.write(json.dumps(sample.fields, default=str) + "\n")
                alive()
        np.save(folder / "ends.npy", ends)
        (folder / "names.json").write_text(json.dumps({"names": names, "paths": paths, "others": others}))

    @cached_property
    def listed(self) -> dict[str, list[str]]:
        """The samples' `names` and their `paths` within a tar, and the `others`, which are files of no sample."""
        return dict(json.loads((self.folder / "names.json").read_text()))

    def fields(self, columns: Sequence[str]) -> list[dict[str, Any]]:
        with (self.folder / "fields.jsonl").open() as lines:
            return [{name: row.get(name) for name in columns} for row in map(json.loads, lines)]

    @contextmanager
    def openers(self) -> Iterator[list[tuple[str, Callable[[], IO[bytes]]]]]:
        ends = np.load(self.folder / "ends.npy").tolist()
        with (self.folder / "images").open("rb") as file:

            def open_image(row: int) -> IO[bytes]:
                return BytesIO(os.pread(file.fileno(), ends[row + 1] - ends[row], ends[row]))

            yield [(name, partial(open_image, row)) for row, name in enumerate(self.listed["names"])]


def read_samples(
    location: Location, layout: ShardLayout | None, data: DataSpec, rules: int, alive: Alive
) -> Samples | None:
    """None for image files, and for one tar that stands for a folder of them after all."""
    if not layout:
        return None
    image = choose_image(layout, data) if layout.images else None
    is_zip = not (location.shards or shard_files(location.files))
    is_one_tar = len(location.files) == 1 and not (is_zip or layout.is_parquet or location.shards)
    if is_one_tar and rules < Since.SHARDS:
        return None

    def write(folder: Path) -> None:
        others: list[str] = []
        with location.tree(is_zip, alive) as tree:
            Samples.write(folder, _all_samples(location, tree, layout, image, others), others, alive)

    samples = Samples(location.decoded(["samples", sorted(location.files), image], write), layout)
    if not samples.listed["names"]:
        raise DataError(f"{location.name} holds no images")
    has_metadata = any(is_metadata(name.rpartition(": ")[2]) for name in samples.listed["others"])
    return None if is_one_tar and has_metadata else samples


def _all_samples(
    location: Location,
    tree: Mapping[str, Callable[[], IO[bytes]]],
    layout: ShardLayout,
    image: str | None,
    others: list[str],
) -> Iterator[Sample]:
    before = 0
    for name in tree if location.shards else shard_files(tree):
        with naming(name, pa.ArrowException), tree[name]() as file:
            if layout.is_parquet:
                assert image
                shard = parquet.ParquetFile(file)
                columns = [each for each in shard.schema_arrow.names if each == image or each in layout.columns]
                place = partial(_place, location, name, before)
                yield from parquet_samples(shard.iter_batches(ROWS_AT_ONCE, columns=columns), layout, image, place)
                before += shard.metadata.num_rows
            else:
                tar = TarSamples(name, layout, image, location.limits)
                yield from tar.read(gunzipped(file))
                others += tar.others


def _place(location: Location, file: str, before: int, row: int) -> str:
    return location.place(before + row) if location.place else f"row {row + 1} of {file}"


def fields_as_table(location: Location, rows: list[dict[str, Any]], options: TableOptions, alive: Alive) -> Table:
    """Fields go through the reader of tables, so that a target may be all that it may be there."""
    text = "".join(json.dumps({"row number": number, **row}, default=str) + "\n" for number, row in enumerate(rows))

    def write(folder: Path) -> None:
        (folder / "fields.jsonl").write_text(text)

    folder = location.decoded(["fields", text], write)
    return read_table(
        Location(location.name, folder, {location.name: folder / "fields.jsonl"}, location.limits), options, alive
    )
