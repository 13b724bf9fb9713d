"""Rows a second from S3 on loopback: Paceline beside other loaders, on the same files and cores, with the same network.

Each side trains one epoch, and reads the files while it is timed. Paceline has a cache of a tenth of the data. A peer
keeps all that it downloads, runs with each of its settings, and its best counts. Run nothing else meanwhile.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import obstore
from obstore.store import S3Store

from benchmarks.setting import embedded
from benchmarks.speed.streaming import files
from tests.harness.compose import ROOT, Compose
from tests.harness.processes import clean_environment
from tests.harness.results import train

HIDDEN, BATCH_SIZE = [256, 128], 256
ROWS = {
    "table": (files.table, 2_000_000, None, "litdata"),
    "parquet-images": (files.parquet_images, 60_000, 32, "litdata"),
    "tars": (files.tar_images, 60_000, 32, "webdataset"),
}
"""The files, their rows, the side that images are resized to, and the peer to match."""
OFFLINE = {"LITDATA_DISABLE_VERSION_CHECK": 1, "HF_HUB_OFFLINE": 1, "AWS_EC2_METADATA_DISABLED": "true"}


def ours(url, side, rows, size, keys):
    """Rows a second, streamed and then in memory, and the network's parameters."""
    settings = keys | {"PACELINE_DATA_ROOTS": url, "PACELINE_STREAM_CACHE_BYTES": size // 10}
    with embedded("--accelerator", "cpu", "--devices", 1, **settings) as service:
        data = {"train": service.client.register(url, "rows")["id"], "validation_fraction": 0, "image_size": side}
        spec = {"trainer": {"kind": "supervised", "network": {"name": "mlp", "hidden": HIDDEN, "dropout": 0}}}
        spec |= {"epochs": 1, "batch_size": BATCH_SIZE, "schedule": "constant", "precision": "fp32", "compile": False}
        for stream in (True, False):
            job = train(service.client, spec | {"data": data | {"stream": stream}}, 1800)["id"]
            yield rows / service.client.metrics(job)[0]["seconds"]
        (counted,) = (event["message"] for event in service.client.events(job) if event["kind"] == "model")
        yield int(counted.split()[0].replace(",", ""))


def theirs(keys, **options):
    with tempfile.TemporaryDirectory() as home:
        command = [arguments.python, "-m", "benchmarks.speed.streaming.peers", json.dumps(options)]
        environment = clean_environment(**keys, **OFFLINE, HOME=home, PYTHONPATH=ROOT)
        done = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, timeout=600)
    if not (result := re.search(r"^result (.*)", done.stdout, re.MULTILINE)):
        raise RuntimeError(f"{options['peer']} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return json.loads(result[1])


def race(name, keys):
    write, rows, side, rival = ROWS[name]
    rows, url = int(rows * arguments.scale) // files.SHARDS * files.SHARDS, f"{keys.pop('PACELINE_STORAGE_URL')}/{name}"
    store = S3Store.from_url(url, config={each.lower(): value for each, value in keys.items()}, client_options=HTTP)
    sizes = {file: store.put(file, content) and len(content) for file, content in write(rows)}
    streamed, in_memory, parameters = ours(url, side, rows, sum(sizes.values()), keys)
    print(f"{name}: {rows:,} rows in {sum(sizes.values()) / 1e6:,.0f} MB; {parameters:,} parameters")
    print(f"  Paceline: {streamed:,.0f} rows/s streamed, and {in_memory:,.0f} in memory", flush=True)
    shared = {"url": url, "signed": obstore.sign(store, "GET", list(sizes), timedelta(hours=1)), "side": side}
    shared |= {"hidden": HIDDEN, "batch_size": BATCH_SIZE, "seconds": arguments.seconds}
    shared["inputs"] = 3 * side * side if side else files.COLUMNS
    for peer in (rival, "datasets"):
        rates = {}
        for workers, low_memory in itertools.product(arguments.workers, (False, True) if peer == "litdata" else [None]):
            own = {"peer": peer, "workers": workers, "low_memory": low_memory, "threads": 1 if workers else CORES}
            result = theirs(keys, **shared, **own)
            assert result["parameters"] == parameters
            rates[f"{workers} workers" + ", low_memory" * bool(low_memory)] = result["rate"]
        ratio, tried = streamed / max(rates.values()), "; ".join(f"{key}: {each:,.0f}" for key, each in rates.items())
        print(f"  {peer}: {max(rates.values()):,.0f} rows/s ({tried}). Paceline has {ratio:.2f} times that", flush=True)
        if peer == rival and ratio < 1:
            yield f"{name} / {peer}"


HTTP, CORES = {"allow_http": True}, len(os.sched_getaffinity(0))
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"some of {', '.join(ROWS)}")
parser.add_argument("--python", type=Path, default=ROOT / ".stream-peers/bin/python", help="the peers' environment")
parser.add_argument("--seconds", type=float, default=15, help="after which a peer's epoch is cut short")
parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, CORES], help="the peers' settings to try")
parser.add_argument("--scale", type=float, default=1, help="of the number of rows")
arguments = parser.parse_args()
with Compose() as compose:
    missed = [label for name in arguments.rows for label in race(name, compose.new_storage())]
sys.exit(f"missed: {', '.join(missed)}" if missed else 0)
