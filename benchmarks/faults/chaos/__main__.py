"""Run as root. Exits with 1 if a job was lost or has different bits, or if anything leaked."""

import argparse
import hashlib
import itertools
import random
import shutil
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import obstore

from benchmarks.faults.chaos import script
from benchmarks.faults.chaos.faults import catalogue
from benchmarks.faults.chaos.network import SERVERS, Host, balancer, enter_private_network
from tests.e2e.commands import output_of, points
from tests.e2e.specs import digits, story
from tests.harness.compose import Compose
from tests.harness.processes import until
from tests.harness.results import result_of, train
from tests.harness.scripts import Script
from tests.harness.services import HOOKS, Cluster

SETTINGS = {"PYTHONPATH": HOOKS, "PACELINE_LEASE_SECONDS": 6, "PACELINE_STALL_SECONDS": 15}
SETTINGS |= {"PACELINE_ALLOW_USER_CODE": True}
WORKERS = ("celery", "token", "token-no-s3")
"""One has the servers' addresses. Two have only a token, and the last of them cannot reach S3."""
GANGS = (1, 3, 2, 1)
SCRIPT = {"command": "python script.py", "code": script.__file__}
FAULTS_AT_ONCE = 2


def add_workers(cluster, hosts, url):
    hosts["token-no-s3"].block(urlsplit(cluster.settings["AWS_ENDPOINT_URL"]).port)
    for name, host in hosts.items():
        if name == "celery":
            cluster.add_worker(name, 2, host.enter, host.address)
        else:
            cluster.add_token_worker(name, 2, "--advertise", host.address, url=url, prefix=host.enter)
    cluster.await_workers()


def job_spec(devices, **more):
    return digits(devices, checkpoint={"every_steps": 10}, **more)


def keep_busy(cluster, arguments, jobs, done):
    """Keep more work queued than there are devices. Each step sleeps, so that a job lives through several faults.

    Every third job is a script. Of the others, half are elastic, and half shard their optimizer.
    """
    live = []
    sizes, chance = itertools.cycle(GANGS), random.Random(arguments.seed)
    while not done.wait(1):
        live = [job for job in live if cluster.client.job(job)["finished_at"] is None]
        while len(live) < len(GANGS):
            steering = Script(cluster.folder, sleep=0.1, forget_optimizer=arguments.forget_optimizer)
            spec = job_spec(size := next(sizes), name=steering.name, shard_optimizer=chance.random() < 0.5)
            spec |= {"resources": {"devices": 4, "min_devices": 1}} if chance.random() < 0.5 else {}
            job = cluster.client.submit(SCRIPT | {"resources": {"devices": size}} if len(jobs) % 3 == 1 else spec)
            live.append(job["id"])
            jobs.append(job["id"])


def inflict(faults, count, seed):
    """The kinds, targets and durations come from the seed. A fault waits until its target has healed."""
    choices, landed, healing = random.Random(seed), Counter(), {}
    slots = threading.Semaphore(FAULTS_AT_ONCE)

    def strike(kind, fault, seconds):
        try:
            hit = fault(seconds)
            landed[kind] += hit
        finally:
            slots.release()

    with ThreadPoolExecutor(FAULTS_AT_ONCE) as pool:
        kinds = itertools.chain.from_iterable(choices.sample(list(faults), len(faults)) for _ in itertools.count())
        while landed.total() < count:
            kind = next(kinds)
            target, seconds = choices.choice(list(faults[kind])), choices.uniform(0.5, 10)
            time.sleep(choices.uniform(0.5, 2))
            if target in healing:
                healing[target].result()
            slots.acquire()
            print(f"{landed.total():4} {kind}: {target}, {seconds:.1f} s", flush=True)
            healing[target] = pool.submit(strike, kind, faults[kind][target], seconds)
    for future in healing.values():
        future.result()
    return landed


def leaks(cluster, hosts, jobs):
    client = cluster.client
    listed = {
        (job, file["sha256"]) for job in jobs for each in client.checkpoints(job) for file in each["files"].values()
    }
    store, stored = cluster.store(), set()
    for job in jobs:
        for key in cluster.objects(f"jobs/{job}"):
            with suppress(FileNotFoundError):
                stored.add((job, hashlib.sha256(obstore.get(store, key).bytes()).hexdigest()))
    return {
        # A worker and its fork server belong there.
        "processes leaked": sum(len(host.processes()) - 2 for host in hosts.values()),
        "devices leaked": 2 * len(hosts) - sum(worker["free_devices"] for worker in client.workers()),
        "scratch folders leaked": len(list(cluster.folder.glob("*/scratch/*/"))),
        "objects leaked": len(stored - listed),
        "objects missing": len(listed - stored),
    }


def is_right(client, job, expected):
    if job["kind"] != "script":
        return result_of(client, job["id"]) == expected
    files = {f"link-{number}": script.chain(script.STEPS) for number in range(3)} | {"step": b"%d" % script.STEPS}
    curve = [(step, {"link": script.chain(step)[0]}) for step in range(1, script.STEPS + 1)]
    return (output_of(client, job["id"]), points(client, job["id"])) == (files, curve)


def judge(cluster, hosts, jobs, expected):
    client, deadline = cluster.client, time.monotonic() + 600
    ended = [client.wait(job, max(0, deadline - time.monotonic())) for job in jobs]
    lost = [job["id"] for job in ended if job["state"] != "succeeded"]
    different = [job["id"] for job in ended if job["id"] not in lost and not is_right(client, job, expected)]
    for job in lost:
        print(f"\n{job} was lost:\n{story(client, job)}")
    attempts = [attempt for job in jobs for attempt in client.attempts(job)]
    resumed = sum(bool(each["first_step"]) for each in attempts)
    print(f"{len(jobs)} jobs, of which {sum(job['attempt'] > 1 for job in ended)} were disturbed")
    scripts = [job for job in ended if job["kind"] == "script"]
    print(f"{len(scripts)} were scripts, of which {sum(job['attempt'] > 1 for job in scripts)} were disturbed")
    print(f"{len(attempts)} attempts, of which {resumed} began from a checkpoint")
    moves = [sum(a["ranks"] != b["ranks"] for a, b in itertools.pairwise(client.attempts(job))) for job in jobs]
    print(f"{sum(map(bool, moves))} jobs changed their number of devices, {sum(moves)} times in all")
    with suppress(TimeoutError):  # the janitors work on a timer
        until(lambda: not any(leaks(cluster, hosts, jobs).values()), 90, pause=2)
    return {"jobs lost": len(lost), "jobs with different bits": len(different)} | leaks(cluster, hosts, jobs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--forget-optimizer", action="store_true", help="break the checkpoints, to see the check fail")
    parser.add_argument("--logs", help="a folder to copy the processes' logs to")
    arguments = parser.parse_args()
    enter_private_network()
    hosts, front = {name: Host(number) for number, name in enumerate(WORKERS)}, Host(len(WORKERS))
    with (
        Compose(SERVERS) as compose,
        Cluster(compose, compose.folder, **SETTINGS) as cluster,
        balancer(front, [cluster.add_api() for _ in range(2)], compose.folder) as url,
    ):
        add_workers(cluster, hosts, url)
        client = cluster.client
        expected = result_of(client, train(client, job_spec(1))["id"])

        jobs, done, began = [], threading.Event(), time.monotonic()
        try:
            with ThreadPoolExecutor(1) as pool:
                feeding = pool.submit(keep_busy, cluster, arguments, jobs, done)
                try:
                    landed = inflict(catalogue(cluster, hosts, front), arguments.faults, arguments.seed)
                finally:
                    done.set()
                feeding.result()
            print(f"{landed.total()} faults in {time.monotonic() - began:.0f} s: {dict(landed)}")
            verdict = judge(cluster, hosts, jobs, expected)
        finally:
            for log in compose.folder.glob("*.log") if arguments.logs else []:
                shutil.copy(log, arguments.logs)
    print(", ".join(f"{count} {name}" for name, count in verdict.items()))
    return any(verdict.values())


if __name__ == "__main__":
    sys.exit(main())
