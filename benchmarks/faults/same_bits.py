"""Trains each family's conformance spec with two installations of Paceline, and compares the weights' hashes.

python -m benchmarks.faults.same_bits OLD/.venv/bin/python .venv/bin/python
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.trainers.test_conformance import CASES, short_spec_of

# It uses only public names, so that any release can run it.
TRAIN = """
import contextlib, hashlib, json, pathlib, sys, tempfile
import paceline_trainers

print(paceline_trainers.__file__, file=sys.stderr)
hashes = {}
for name, spec in json.load(sys.stdin).items():
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(None):
        paceline_trainers.train(spec, out)
        hashes[name] = hashlib.sha256(pathlib.Path(out, "latest", "model.safetensors").read_bytes()).hexdigest()
json.dump(hashes, sys.stdout)
"""


def hashes(specs, python):
    """Isolated, so that neither the current folder nor PYTHONPATH can lend it the other's code."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    options = {"input": json.dumps(specs), "stdout": subprocess.PIPE, "text": True, "env": environment}
    return json.loads(subprocess.run([python, "-I", "-c", TRAIN], check=True, **options).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pythons", nargs=2, metavar="PYTHON", help="an interpreter that has Paceline installed")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES, metavar="NAME", help="by default, all")
    parser.add_argument("--epochs", type=float, default=2.5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        specs = {name: short_spec_of(CASES[name], Path(folder), epochs=arguments.epochs) for name in arguments.cases}
        first, second = pool.map(partial(hashes, specs), arguments.pythons)
    for name in specs:
        print(f"{name:24} {first[name][:16]} {second[name][:16]} {'same' if first[name] == second[name] else 'DIFFER'}")
    print(f"{sum(first[name] == second[name] for name in specs)} of {len(specs)} have the same bits.")
    sys.exit(first != second)


if __name__ == "__main__":
    main()
