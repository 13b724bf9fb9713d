"""Tables in many small files, and a look at the batches that a job draws from them."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from paceline.formats.files.ranged import PlainFiles
from paceline_trainers.data.streaming import lines, parquet
from paceline_trainers.data.streaming.source import StreamSource
from tests.trainers.jobs import train

SMALL = {"trainer": {"kind": "supervised", "network": {"name": "mlp", "hidden": [16]}}, "batch_size": 50, "epochs": 1}


def columns(rows, classes=2, seed=0):
    """Sorted by class. `a`, which is the first feature, is the row's number plus a half."""
    noise, label = np.random.default_rng(seed).normal(size=rows), np.arange(rows) * classes // rows
    return {"a": np.arange(rows) + 0.5, "b": label + 0.1 * noise, "label": label}


def sharded(folder, table, files, form="parquet", **options):
    """The path of a new folder with the table in so many files."""
    path, table = Path(tempfile.mkdtemp(dir=folder)), pa.table(table)
    for number, rows in enumerate(np.array_split(np.arange(len(table)), files)):
        if form == "parquet":
            pq.write_table(table.take(rows), path / f"part-{number}.parquet", **options)
        else:
            text = "".join(json.dumps(row, default=str) + "\n" for row in table.take(rows).to_pylist())
            (path / f"part-{number}.jsonl").write_text(text)
    return str(path)


@contextmanager
def narrow(lanes=4, sample_rows=100_000, block_bytes=1 << 20):
    """Windows of a few blocks, so that a small table has many."""
    values = {"lanes": lanes, "sample_rows": sample_rows, "block_bytes": block_bytes}
    with mock.patch.dict(vars(parquet.PARQUET), values), mock.patch.dict(vars(lines.JSON_LINES), values):
        yield


class Counted(PlainFiles):
    """As remote files are read. It counts their bytes in a file, which all processes share."""

    is_local = False

    def read(self, file, start, stop):
        self.cache.parent.mkdir(parents=True, exist_ok=True)
        with (self.cache.parent / "reads").open("a") as log:
            print(stop - start, file=log)
        return super().read(file, start, stop)


def bytes_read(folder):
    return sum(map(int, (folder / "cache" / "reads").read_text().split()))


def size_of(path):
    return sum(each.stat().st_size for each in Path(path).rglob("*") if each.is_file())


def streamed(path, folder, spec=None, group=None, data=None, **options):
    """The job's recorder. Its `batches` are those that this rank trained on, before they were scaled."""
    batches, fetch = [], StreamSource.fetch_compact

    def noting(source, indices):
        batches.append(batch := fetch(source, indices))
        return batch

    spec = SMALL | {"data": {"train": path, "stream": True, **(data or {})}} | (spec or {})
    with mock.patch.object(StreamSource, "fetch_compact", noting):
        recorder = train(group, spec, folder, **options)
    recorder.batches = batches
    return recorder


def trained_rows(recorder):
    return [int(each) for batch in recorder.batches for each in batch.inputs[:, 0]]
