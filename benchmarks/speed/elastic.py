"""Elastic jobs and sharded optimizers."""

import argparse
import math
import random
import statistics
from dataclasses import dataclass
from datetime import datetime

import torch
from torch import nn

from benchmarks.setting import cluster, memory, spread
from benchmarks.speed.reaction import seconds_until
from paceline.spec import PartSpec
from paceline_control.scheduler import elastic
from paceline_control.scheduler.fair_share import QueuedJob
from paceline_control.scheduler.plan import Node, plan
from paceline_control.scheduler.resource_pool import RunningJob
from paceline_trainers.engine import Part
from paceline_trainers.engine.optim.optimizers import PartOptimizer
from tests.e2e.specs import digits
from tests.harness.processes import until
from tests.trainers.ranks import on_ranks

ENDLESS = digits(epochs=100_000, compile=False, checkpoint={})
DAY = 86_400
NODES, DEVICES_A_NODE = 8, 8
RESTART_SECONDS = 30
"""From being placed to the first step, and also from being asked to stop until the devices are free."""


def room(turns=10):
    """On a worker of two devices, which the elastic job fills."""
    with cluster() as service:
        client, times = service.client, {"to the urgent job's first step": [], "to training on one device": []}
        times["from the urgent job's end to training on two"] = []

        def trains_on(job_id, ranks):
            return any(
                each["ranks"] == ranks and each["started_at"] and not each["ended_at"]
                for each in client.attempts(job_id)[-1:]
            )

        for _ in range(turns):  # a new job each time, as one that is often disturbed waits longer to grow
            job_id = client.submit(ENDLESS | {"resources": {"devices": 2, "min_devices": 1}})["id"]
            until(lambda job_id=job_id: trains_on(job_id, 2))
            urgent = client.submit(ENDLESS | {"priority": 1})
            until(lambda both=(job_id, urgent["id"]): all(trains_on(each, 1) for each in both))
            for each, measured in zip((urgent["id"], job_id), times.values(), strict=False):
                measured.append(_moment(client.attempts(each)[-1]["started_at"]) - _moment(urgent["created_at"]))
            times["from the urgent job's end to training on two"].append(
                seconds_until(lambda urgent=urgent: client.cancel(urgent["id"]), lambda _, j=job_id: trains_on(j, 2))
            )
            first, second, third = client.attempts(job_id)
            assert first["last_step"] == second["first_step"] < second["last_step"] == third["first_step"]
            client.wait(client.cancel(job_id)["id"])
        for name, values in times.items():
            print(f"{name}, s: {spread(values)}")


def _moment(text):
    return datetime.fromisoformat(text).timestamp()


@dataclass
class Simulated:
    """It works at a rate that grows as its devices to the power of 0.9."""

    id: str
    arrives: float
    devices: int
    fewest: int
    priority: int
    work: float
    gang: dict | None = None
    placed: float = 0.0
    stops: float | None = None
    resizing: bool = False
    idle_since: float | None = None
    bounces: int = 0
    began: float | None = None
    ended: float | None = None

    @property
    def held(self):
        return sum(map(len, self.gang.values()))


def arrivals(seed, load, is_elastic):
    """Jobs of 1 to 16 devices, lasting 40 minutes in the median. A tenth are urgent, and a third are scripts."""
    chance, jobs, moment = random.Random(seed), [], 0.0
    sizes, weights = (1, 2, 4, 8, 16), (35, 25, 20, 15, 5)
    device_seconds = statistics.fmean(sizes, weights) * 2400 * math.exp(0.5)
    while (moment := moment + chance.expovariate(load * NODES * DEVICES_A_NODE / device_seconds)) < DAY:
        (devices,), seconds = chance.choices(sizes, weights), chance.lognormvariate(math.log(2400), 1)
        is_script, priority = chance.random() < 1 / 3, int(chance.random() < 0.1)
        fewest = max(1, devices // 4) if is_elastic and not is_script else devices
        jobs.append(Simulated(str(len(jobs)), moment, devices, fewest, priority, seconds * devices**0.9))
    return jobs


def simulate(jobs, tick=10):
    """Through the real `plan`.

    Returns the day's share of device time in which no step was taken, the share in which a device was free while a
    job waited, and the restarts.
    """
    free = {str(node): set(range(DEVICES_A_NODE)) for node in range(NODES)}
    coming, live, worked, stranded, restarts, now = list(reversed(jobs)), {}, 0, 0, 0, 0
    while coming or live:
        now += tick
        while coming and coming[-1].arrives <= now:
            live[coming[-1].id] = coming[-1]
            coming.pop()
        for job in [job for job in live.values() if job.gang]:
            if job.stops is None and now > job.placed + RESTART_SECONDS:
                job.work -= tick * job.held**0.9
                worked += tick * job.held * (now <= DAY)
            if job.work <= 0 or now >= (job.stops or math.inf):
                for node, devices in job.gang.items():
                    free[node] |= set(devices)
                job.gang, job.stops, job.resizing, job.idle_since = None, None, False, None
                restarts += job.work > 0
                if job.work <= 0:
                    live.pop(job.id).ended = now
        _schedule(live, free, now)
        if now <= DAY and not all(job.gang for job in live.values()):
            stranded += tick * sum(map(len, free.values()))
    whole = DAY * NODES * DEVICES_A_NODE
    return 1 - worked / whole, stranded / whole, restarts


def _schedule(live, free, now):
    nodes = [Node(name, "cuda", "same", DEVICES_A_NODE, tuple(sorted(each))) for name, each in free.items()]
    running = [
        RunningJob(
            *(job.id, job.priority, job.arrives, job.placed, job.held, "cuda", job.stops is not None),
            surplus=job.held - job.fewest,
            wanted=job.devices - job.held,
            resizing=job.resizing,
            platform="same",
        )
        for job in live.values()
        if job.gang
    ]
    waiting = [
        QueuedJob(job.id, job.priority, job.arrives, job.arrives, job.devices, "cuda", min_devices=job.fewest)
        for job in live.values()
        if not job.gang
    ]
    decided = plan(nodes, running, waiting)
    for job in live.values():
        job.idle_since = (job.idle_since or now) if job.id in decided.growth else None
        if job.id in decided.gangs:
            job.gang, job.placed, job.began = decided.gangs[job.id], now, job.began or now
            for node, devices in job.gang.items():
                free[node] -= set(devices)
        elif job.id in decided.preempted_for and job.stops is None:
            job.stops, job.resizing = now + RESTART_SECONDS, job.id in decided.shrunk
            if job.resizing:
                job.bounces = elastic.bounces_after(job.bounces, now - job.placed, RESTART_SECONDS)
        elif job.idle_since and now - job.idle_since >= elastic.wait_seconds(RESTART_SECONDS, job.bounces):
            job.resizing = job.work / job.held**0.9 >= elastic.wait_seconds(RESTART_SECONDS, 0)
            job.stops = now + RESTART_SECONDS if job.resizing else None


def day(seeds=10):
    for load in (0.7, 0.95):
        for is_elastic in (False, True):
            days = [arrivals(seed, load, is_elastic) for seed in range(seeds)]
            idle, stranded, restarts = map(statistics.fmean, zip(*map(simulate, days), strict=True))
            jobs = [job for each in days for job in each]
            wait = statistics.fmean(job.began - job.arrives for job in jobs) / 60
            whole = statistics.fmean(job.ended - job.arrives for job in jobs) / 60
            print(
                f"load {load}, {'with' if is_elastic else 'without'} min_devices: {len(jobs) / seeds:.0f} jobs a day "
                f"wait {wait:.1f} min and end after {whole:.1f} min; {idle:.3f} is idle, "
                f"{stranded:.3f} while a job waits; {restarts:.0f} restarts a day"
            )


def _optimizer_memory(group, is_sharded):
    """The bytes of its state's tensors, and how far its first step makes the process grow, in MB."""
    network = nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(25)))
    spec = PartSpec(optimizer={"name": "Adam"})
    part = PartOptimizer("model", Part(network), spec, group if is_sharded else None)
    gradient = torch.ones(sum(each.numel() for each in part.parameters))
    for each, piece in zip(part.parameters, gradient.split([each.numel() for each in part.parameters]), strict=True):
        each.grad = piece.view_as(each)
    before = memory("self", "VmRSS")
    part.step(gradient, torch.zeros(()), None)
    held = sum(tensor.nbytes for state in part.optimizer.state.values() for tensor in state.values())
    return held / 1e6, memory("self", "VmRSS") - before


def shards():
    (whole,), sharded = on_ranks(1, _optimizer_memory, False), on_ranks(4, _optimizer_memory, True)
    for name, alone, most in zip(
        ("tensors", "resident memory"), whole, map(max, zip(*sharded, strict=True)), strict=True
    ):
        print(f"{name}: {alone:.0f} MB whole, and at most {most:.0f} MB on one of four ranks: {most / alone:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    known = {each.__name__: each for each in (room, day, shards)}
    parser.add_argument("names", nargs="+", choices=known)
    for name in parser.parse_args().names:
        known[name]()
