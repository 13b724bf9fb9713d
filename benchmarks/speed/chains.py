"""Jobs that wait for each other. A child must start within a second of its parent's end, and each job must run once.

`chain` is 100 scripts in one file, of which each adds 1 to its parent's number. `family` is one parent with 1,000
children. `data` is a trainer that reads its parent's table, whose headers are checked first.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from benchmarks.setting import cluster, embedded, spread
from tests.harness.results import succeed

TARGET_SECONDS = 1.0
TABLE = "(echo x,label; for n in $(seq 200); do echo $n,$((n % 2)); done) > rows.csv"


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def noting(name, ledger):
    """The start of a command, which leaves a line with the time each time that it runs."""
    return f"echo {name} $EPOCHREALTIME >> {ledger}; "


def starts(ledger, names):
    """When each command began. Raises unless each has run exactly once."""
    lines = [line.split() for line in ledger.read_text().splitlines()]
    assert Counter(name for name, _ in lines) == Counter(names), "a job has not run, or has run twice"
    return {name: float(at) for name, at in lines}


def chain(client, ledger, options):
    names = [f"j{number}" for number in range(options.length)]
    jobs = {names[0]: {"command": noting(names[0], ledger) + "echo 1 > n"}}
    for parent, name in pairwise(names):
        adding = "echo $(($(cat $PACELINE_INPUT_N/n) + 1)) | tee n"
        jobs[name] = {"command": noting(name, ledger) + adding, "inputs": {"n": {"job": parent, "path": "n"}}}
    began = time.time()
    made = client.submit({"jobs": jobs})
    submitted = time.time()
    succeed(client, made["id"], 1200)
    assert client.logs(made["id"])[-1]["line"] == str(len(names))
    ended = {name: client.job(each["id"]) for name, each in made["jobs"].items()}
    at = starts(ledger, names)
    gaps = [at[name] - seconds(ended[parent]["finished_at"]) for parent, name in pairwise(names)]
    print(
        f"chain: {len(names)} jobs ran once each; {submitted - began:.1f} s to submit, {time.time() - began:.0f} in all"
    )
    print(f"chain: seconds from a parent's end to its child's first command: {spread(gaps)}")
    return max(gaps)


def family(client, ledger, options):
    parent = client.pause(client.submit({"command": "sleep 1; echo 1 > n"})["id"])["id"]
    client.wait(parent)
    names = [f"c{number}" for number in range(options.children)]
    reading = "test $(cat $PACELINE_INPUT_N/workdir/n) = 1"
    ids = [client.submit({"command": noting(name, ledger) + reading, "inputs": {"n": parent}})["id"] for name in names]
    end = seconds(succeed(client, client.resume(parent)["id"])["finished_at"])
    assert {succeed(client, each, 1200)["attempt"] for each in ids} == {1}
    at = starts(ledger, names).values()
    print(
        f"family: {len(names):,} children ran once each, {min(at) - end:.2f} to {max(at) - end:.0f} s after the parent"
    )
    return min(at) - end


def data(client, _, options):
    placed, training = [], []
    for _ in range(options.rounds):
        child = {"trainer": "supervised", "data": {"train": {"job": "a", "path": "rows.csv"}, "target": "label"}}
        made = client.submit({"jobs": {"a": {"command": TABLE}, "b": child | {"epochs": 1}}})
        (attempt,) = client.attempts(succeed(client, made["id"])["id"])
        end = seconds(client.job(made["jobs"]["a"]["id"])["finished_at"])
        placed.append(seconds(attempt["placed_at"]) - end)
        training.append(seconds(attempt["started_at"]) - end)
    print(f"data: seconds from the parent's end until the trainer has its device: {spread(placed)}")
    print(f"data: until its first step: {spread(training)}")
    return max(training)


def main():
    cases = {each.__name__: each for each in (chain, family, data)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--length", type=int, default=100)
    parser.add_argument("--children", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cluster", action="store_true", help="PostgreSQL, Redis, S3 and two APIs.")
    options, settings = parser.parse_args(), {"PACELINE_ALLOW_USER_CODE": True}
    started = cluster(apis=2, **settings) if options.cluster else embedded("--devices", 2, **settings)
    with started as service, tempfile.TemporaryDirectory() as folder:
        succeed(service.client, service.client.submit({"command": "true"})["id"])
        slowest = max([cases[name](service.client, Path(folder, name), options) for name in options.only])
    return slowest > TARGET_SECONDS


if __name__ == "__main__":
    sys.exit(main())
