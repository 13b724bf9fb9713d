"""Writes images as WebDataset's tars and as Parquet in Hugging Face's layout, without Paceline's code."""

import io
import json

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

from tests.trainers.jobs import tarred


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def stripes(rows, classes=3, side=8):
    """Noisy images, sorted by class, in each of which a bright line tells the class."""
    labels = np.arange(rows) * classes // rows
    pixels = np.random.default_rng(0).integers(0, 100, (rows, side, side), dtype=np.uint8)
    pixels[np.arange(rows), labels] += 150
    return pixels, labels


def tars(samples, count, mode="w"):
    """Each sample is its files' contents by their endings."""
    shards = np.array_split(np.arange(len(samples)), count)
    return {
        f"shard-{number}.tar" + ".gz" * (mode != "w"): tarred(
            {f"{row:05}.{ending}": content for row in rows for ending, content in samples[row].items()}, mode
        )
        for number, rows in enumerate(shards)
    }


def parquet_bytes(table, rows_a_group=None):
    parquet.write_table(table, file := io.BytesIO(), row_group_size=rows_a_group)
    return file.getvalue()


def hub_files(images, count, names=None, rows_a_group=None, **columns):
    """`names` are those of the classes in the column `label`."""
    features = {"image": {"_type": "Image"}} | ({"label": {"names": names, "_type": "ClassLabel"}} if names else {})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    table = pa.table({"image": pa.array([{"bytes": each} for each in images], kind), **columns}, metadata=metadata)
    return {
        f"train-{number:05}-of-{count:05}.parquet": parquet_bytes(table.take(rows), rows_a_group)
        for number, rows in enumerate(np.array_split(np.arange(len(images)), count))
    }
