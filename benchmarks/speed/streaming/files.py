"""The files that both sides of the race read: a table, and the same JPEG images as Parquet and as tars."""

import io
import tarfile

import numpy as np
import pyarrow as pa
from PIL import Image

from benchmarks.setting import fashion
from tests.trainers.shards import hub_files, parquet_bytes

SHARDS, COLUMNS, STORED_SIDE = 16, 30, 96


def table(rows):
    random = np.random.default_rng(0)
    for number in range(SHARDS):
        values = random.normal(size=(COLUMNS, rows // SHARDS)).astype(np.float32)
        columns = {f"x{at}": each for at, each in enumerate(values)} | {"label": values[:10].argmax(0)}
        yield f"part-{number:02}.parquet", parquet_bytes(pa.table(columns), 16_384)


def jpegs(rows):
    """Fashion-MNIST, enlarged and in colour, at about 4 kB each."""
    images, labels = (each[: min(rows, 5000)] for each in fashion("train"))
    files = []
    for grey in images:
        colour = Image.fromarray(np.dstack([grey, grey.T, grey[::-1]])).resize((STORED_SIDE, STORED_SIDE))
        colour.save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    return [files[row % len(files)] for row in range(rows)], np.resize(labels, rows).astype(np.int64)


def parquet_images(rows):
    images, labels = jpegs(rows)
    yield from hub_files(images, SHARDS, rows_a_group=100, label=labels).items()  # as Hugging Face groups images


def tar_images(rows):
    return tar_shards("jpg", *jpegs(rows), SHARDS)


def tar_shards(ending, images, labels, count):
    """In the format that WebDataset's own writer uses."""
    for number, rows in enumerate(np.array_split(np.arange(len(images)), count)):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as tar:
            for row in rows:
                for name, content in ((f"{row:07}.cls", b"%d" % labels[row]), (f"{row:07}.{ending}", images[row])):
                    (entry := tarfile.TarInfo(name)).size = len(content)
                    tar.addfile(entry, io.BytesIO(content))
        yield f"shard-{number:03}.tar", file.getvalue()
