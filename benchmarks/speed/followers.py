"""Training and other requests, with 200 streams and long polls open against none. Training may be 10% slower."""

import selectors
import socket
import statistics
import sys
import time
from contextlib import ExitStack
from typing import NamedTuple

import psutil

from benchmarks.setting import embedded, spread
from tests.e2e.specs import digits

FOLLOWERS = 200
TURNS = 7
SECONDS = 6
TARGET = 1.1
PROBE_SECONDS = 0.5
# Its epochs are short, so it has more news for its followers than most jobs.
JOB = digits(epochs=100_000, compile=False, time_limit_seconds=SECONDS, checkpoint={})


class Turn(NamedTuple):
    steps: int
    latencies: list[float]
    cores: float
    """The share of a core that the service's own process used."""


def follow(service, job_id, as_stream):
    """A bare socket: 200 real clients on this machine would slow training more than the service does."""
    path = f"/v1/jobs/{job_id}{'/stream' if as_stream else '?wait=600'}"
    reader = socket.create_connection((service.http.base_url.host, service.http.base_url.port))
    head = [f"GET {path} HTTP/1.1", "Host: paceline", f"Authorization: Bearer {service.token}", "Connection: close"]
    reader.sendall("\r\n".join([*head, "", ""]).encode())
    return reader


def turn(service, followers):
    """A job on every device, each until its time limit. Half of the followers are streams."""
    client, process = service.client, psutil.Process(service.process.popen.pid)
    process.cpu_percent()
    ids = [client.submit(JOB)["id"] for _ in range(client.workers()[0]["devices"])]
    received, latencies, probed_at = [bytearray() for _ in range(followers)], [], time.monotonic()
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for index, text in enumerate(received):
            reader = stack.enter_context(follow(service, ids[index % len(ids)], index < followers / 2))
            selector.register(reader, selectors.EVENT_READ, text)
        running = True
        while running or selector.get_map():
            for key, _ in selector.select(PROBE_SECONDS / 5):
                key.data.extend(block := key.fileobj.recv(1 << 20))
                if not block:
                    selector.unregister(key.fileobj)
            if running and (began := time.monotonic()) > probed_at + PROBE_SECONDS:
                jobs = client.jobs(limit=len(ids))
                latencies.append((probed_at := time.monotonic()) - began)
                running = not all(job["finished_at"] for job in jobs)
    assert all(job["error"]["kind"] == "time_limit" for job in jobs)
    assert all(text.startswith(b"HTTP/1.1 200") for text in received)
    assert all(b'"state":"failed"' in text for text in received), "a follower did not hear of its job's end"
    return Turn(sum(job["progress"]["step"] for job in jobs), latencies, process.cpu_percent() / 100)


def main():
    sides = {0: [], FOLLOWERS: []}
    with embedded("--accelerator", "cpu") as service:
        service.client.wait(service.client.submit(JOB | {"epochs": 1})["id"])  # decodes the data
        for number in range(TURNS):
            for followers in sorted(sides, reverse=bool(number % 2)):
                sides[followers].append(turn(service, followers))
    for followers, turns in sides.items():
        print(f"{followers} open, steps in {SECONDS} s: {spread([each.steps for each in turns], 0)}")
        print(f"  a list of jobs, ms: {spread([1000 * seconds for each in turns for seconds in each.latencies], 0)}")
        print(f"  cores that the service used: {spread([each.cores for each in turns])}")
    ratios = [alone.steps / followed.steps for alone, followed in zip(*sides.values(), strict=True)]
    print(f"time for a step, with {FOLLOWERS} open against none: {spread(ratios)}")
    return statistics.median(ratios) > TARGET


if __name__ == "__main__":
    sys.exit(main())
