"""The faults. Each takes a duration, heals what it broke, and says whether it found something to hit."""

import random
import signal
import time
from contextlib import suppress
from functools import partial

import psutil

from paceline.client import ApiError
from paceline.client.transport import UnreachableError
from tests.harness.processes import until
from tests.harness.services import ranks_of


def _start_again(cluster, name):
    def known():
        return {worker["id"] for worker in cluster.client.workers() if worker["name"] == name}

    def has_joined():
        if not worker.running:  # a token worker that finds no API exits, and systemd would start it again
            worker.start()
        return known() - before

    before, worker = known(), cluster.workers[name]
    until(has_joined, 180, f"{name} to join", pause=0.2)


def end_worker(cluster, name, number, seconds):
    cluster.workers[name].stop(number, 180)
    time.sleep(seconds)
    _start_again(cluster, name)
    return True


def freeze(process, seconds):
    process.signal_all(signal.SIGSTOP)
    time.sleep(seconds)
    process.signal_all(signal.SIGCONT)
    return True


def kill_rank(worker, seconds):
    with suppress(IndexError, psutil.NoSuchProcess):
        ranks = ranks_of(worker)
        ranks[-(int(seconds) % 2)].kill()
        return True
    return False


def unplug(host, seconds):
    host.plug(False)
    time.sleep(seconds)
    host.plug(True)
    return True


def split_workers(hosts, seconds):
    for host in hosts:
        host.isolate(True)
    time.sleep(2 * seconds)  # sometimes longer than ranks wait for each other
    for host in hosts:
        host.isolate(False)
    return True


def kill_api(api, seconds):
    api.kill()
    time.sleep(seconds)
    api.start().await_(api.healthy, 180)
    return True


def restart_server(compose, name, seconds):
    server = compose.server(name)
    server.stop(signal.SIGQUIT if name == "postgres" else signal.SIGKILL)  # neither gets to shut down cleanly
    time.sleep(seconds)
    compose.server(name)
    return True


def _insist(request):
    """Through another fault's outage. If it is refused, the job has ended or an earlier try got through."""

    def is_answered():
        with suppress(UnreachableError):
            with suppress(ApiError):
                request()
            return True

    until(is_answered, 180, "the API to answer", pause=0.5)


def resize_job(client, seconds):
    """Pause a trainer's job, and resume it on another number of devices."""
    chance = random.Random(seconds)
    running = [job for job in client.jobs(state="running") if job["kind"] != "script"]
    if not running:
        return False
    job = chance.choice(running)
    _insist(partial(client.pause, job["id"]))
    if client.wait(job["id"], 300)["state"] != "paused":
        return False
    others = sorted({1, 2, 3, 4} - {job["spec"]["resources"]["devices"]})
    _insist(partial(client.resume, job["id"], devices=chance.choice(others)))
    return True


def catalogue(cluster, hosts, front):
    """For each kind of fault, the fault for each of its targets. `front` is the host of the APIs' balancer."""
    workers, apis = cluster.workers, {f"api-{index}": api for index, api in enumerate(cluster.apis)}
    return {
        "kill a worker": {name: partial(end_worker, cluster, name, signal.SIGKILL) for name in workers},
        "SIGTERM a worker": {name: partial(end_worker, cluster, name, signal.SIGTERM) for name in workers},
        "freeze a worker": {name: partial(freeze, worker) for name, worker in workers.items()},
        "kill a rank": {name: partial(kill_rank, worker) for name, worker in workers.items()},
        "cut a worker off": {name: partial(unplug, host) for name, host in hosts.items()},
        "cut the workers off from each other": {"network": partial(split_workers, hosts.values())},
        "kill an API": {name: partial(kill_api, api) for name, api in apis.items()},
        "freeze an API": {name: partial(freeze, api) for name, api in apis.items()},
        "cut the APIs off from the workers": {"balancer": lambda seconds: unplug(front, 2 * seconds)},
        "resize a job": {"a job": partial(resize_job, cluster.client)},
        "restart PostgreSQL": {"postgres": partial(restart_server, cluster.compose, "postgres")},
        "restart Redis": {"redis": partial(restart_server, cluster.compose, "redis")},
        "restart S3": {"seaweedfs": partial(restart_server, cluster.compose, "seaweedfs")},
    }
