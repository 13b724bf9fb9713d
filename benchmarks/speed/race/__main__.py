"""Prints each row's median ratio, with its spread and its target. Run nothing else meanwhile."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.setting import embedded, spread
from benchmarks.speed.race import overheads, throughput
from benchmarks.speed.race.track import Track

ON_A_CPU = throughput.ON_A_CPU | overheads.ROWS
ROWS = ON_A_CPU | throughput.ON_A_GPU

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("rows", nargs="*", help=f"gpu, or some of {', '.join(ROWS)}; by default all for a CPU")
parser.add_argument("--turns", type=int, default=3)
parser.add_argument("--seconds", type=float, default=20, help="the least that a run lasts")
parser.add_argument("--threads", type=int, help="for each rank of both sides; by default each side chooses")
parser.add_argument("--spec", type=json.loads, default={}, help="fields to set in our jobs, as JSON")
arguments = parser.parse_args()
names = list(throughput.ON_A_GPU) if arguments.rows == ["gpu"] else arguments.rows or list(ON_A_CPU)
if unknown := set(names) - set(ROWS):
    parser.error(f"there is no row {', '.join(unknown)}")
on_a_gpu, missed = set(names) <= set(throughput.ON_A_GPU), []
accelerator = "cuda" if arguments.rows == ["gpu"] else "auto" if on_a_gpu else "cpu"

for name in names:
    # A row of speeds has the whole machine, as its peers do.
    devices = ["--devices", ROWS[name].ranks] if name in throughput.ON_A_CPU else []
    with (
        tempfile.TemporaryDirectory() as folder,
        embedded("--accelerator", accelerator, *devices, PACELINE_ALLOW_USER_CODE=True) as service,
    ):
        track = Track(service, Path(folder), arguments.seconds, noise=on_a_gpu, threads=arguments.threads)
        if name == names[0]:
            print(service.client.workers()[0]["platform"])
        for label, ratios, target, direction in ROWS[name](name, track, arguments.turns, arguments.spec):
            met = direction * (statistics.median(ratios) - target) >= 0
            missed += [] if met else [label]
            verdict = f"{'at least' if direction > 0 else 'at most'} {target}: {'met' if met else 'MISSED'}"
            print(f"  => {label}: {spread(ratios)}; {verdict}", flush=True)
sys.exit(f"missed: {', '.join(missed)}" if missed else 0)
