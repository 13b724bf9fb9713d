"""Registers a folder of a million images and one of 4 TB of tars, and starts a script that reads each in place."""

import io
import os
import sys
import tarfile
import tempfile
import time
from datetime import datetime
from pathlib import Path

from PIL import Image

from benchmarks.setting import memory
from tests.harness.results import train
from tests.harness.services import Embedded


def images(folder, count):
    """A thousand hard links in each class's folder."""
    for label in range(count // 1000):
        (parent := folder / f"class-{label:04}").mkdir(parents=True)
        Image.new("L", (8, 8)).save(first := parent / "image-00000000.png")
        for number in range(1, 1000):
            os.link(first, parent / f"image-{number:08}.png")
    return folder


def shards(folder, count):
    """Each has ten samples, and is then a sparse file of 1 GB."""
    folder.mkdir()
    Image.new("L", (8, 8)).save(image := io.BytesIO(), "png")
    for number in range(count):
        with tarfile.open(path := folder / f"shard-{number:05}.tar", "w") as tar:
            for name, content in (
                (f"{row}.{kind}", each)
                for row in range(10)
                for kind, each in (("png", image.getvalue()), ("cls", b"1"))
            ):
                (entry := tarfile.TarInfo(name)).size = len(content)
                tar.addfile(entry, io.BytesIO(content))
        os.truncate(path, 10**9)
    return folder


def main(count):
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch, "data")).mkdir()
        folders = [shards(root / "shards", count // 250), images(root / "images", count)]
        with Embedded(Path(scratch), PACELINE_DATA_ROOTS=root, PACELINE_ALLOW_USER_CODE=True) as service:
            train(service.client, {"command": "true"})
            for folder in folders:
                began = time.monotonic()
                dataset = service.client.register(str(folder), folder.name)
                registered = time.monotonic()
                job = train(service.client, {"command": "true", "inputs": {"data": dataset["id"]}})
                (attempt,) = service.client.attempts(job["id"])
                placed, started = (datetime.fromisoformat(attempt[each]) for each in ("placed_at", "started_at"))
                print(
                    f"{dataset['file_count']:,} files of {dataset['stream_format']}, {dataset['size']:,} bytes: "
                    f"registered in {registered - began:.1f} s, started in {(started - placed).total_seconds():.1f} s, "
                    f"the service's peak memory {memory(service.process.popen.pid, 'VmHWM'):,.0f} MB"
                )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
