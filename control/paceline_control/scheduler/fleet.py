"""The workers, the pools and the jobs that hold devices, read from the database as the planner's plain data."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import replace
from typing import Any, cast

from sqlalchemy import Text, select
from sqlalchemy.orm import Session

from paceline.plane.interface import model_of
from paceline.spec.resources import shown_bytes
from paceline.states import State, Stop
from paceline_control.scheduler import elastic, platforms
from paceline_control.scheduler.choices import Prospects, Supply, choose
from paceline_control.scheduler.fair_share import QueuedJob
from paceline_control.scheduler.fit import ANY, Needs, Offer, OnDevices, suits
from paceline_control.scheduler.plan import zones_of
from paceline_control.scheduler.resource_pool import Hold, RunningJob
from paceline_control.scheduler.sizing import Rooms, sized
from paceline_control.scheduler.zones import Node
from paceline_control.store import pools
from paceline_control.store.accounts import quotas
from paceline_control.store.database import now
from paceline_control.store.models import Allocation, Job, Json, Worker, WorkerToken

GIVE_UP_SECONDS = 600.0
"""For a pool that has failed for so long, no worker stays idle and no job stays on its platform."""

NEEDS = (Job.needs.cast(Text).label("needs"), Job.project, Job.disk_bytes, Job.unfit.cast(Text).label("unfit"))
"""What `Fleet.needs` takes. As text, each of the few values in a long queue is parsed once."""


class Fleet:
    def __init__(self, session: Session, silent_seconds: float = math.inf) -> None:
        """It leaves out the workers that have been silent for so long, although they hold a lease."""
        self._session, time = session, now(session)
        answering = ~Worker.retired & (Worker.lease_until > time) & (Worker.seen_at > max(0, time - silent_seconds))
        alive = session.scalars(select(Worker).where(answering).order_by(Worker.name)).all()
        self.workers = {worker.id: worker for worker in alive if not worker.draining}
        """Those that take jobs."""
        self.drained = sum(worker.devices for worker in alive if worker.draining)
        self._projects: dict[str | None, Collection[str] | None] = {None: None}
        self._projects |= {token.name: token.projects for token in session.scalars(select(WorkerToken))}
        self._nodes = [node for worker in self.workers.values() for node in self._nodes_of(worker)]
        self.pools = pools.statuses(session)
        joined = Counter((worker.pool, worker.token) for worker in self.workers.values())
        self.supplies = [self._supply(each, joined[each.pool.name, each.pool.token], time) for each in self.pools]
        offers = [node.offer for node in self._nodes] + [pool.offer for pool in self.supplies]
        self._named_projects = {project for offer in offers for project in offer.projects or ()}
        self._least_disk = min((offer.disk for offer in offers if offer.disk is not None), default=2**63)
        self._all_run_own_code = all(offer.runs_own_code for offer in offers)
        self._all_run_images = all(offer.runs_images for offer in offers)
        self._needs: dict[tuple[object, ...], Needs] = {}
        self._sized: dict[tuple[object, ...], QueuedJob] = {}

    def needs(self, asked: str | None, project: str | None, disk: int, unfit: str) -> Needs:
        """Without what makes no difference among these workers, so that the planner sees many jobs as alike."""
        project, disk = project if project in self._named_projects else None, disk if disk > self._least_disk else 0
        if (key := (asked, project, disk, unfit)) not in self._needs:
            given = json.loads(asked or "{}")
            given["require"] = tuple((label, tuple(each)) for label, each in given.get("require", {}).items())
            given["own_code"] = given.get("own_code", False) and not self._all_run_own_code
            given["image"] = given.get("image", False) and not self._all_run_images
            tables = given.get("estimates", {}).items()
            given["estimates"] = tuple((kind, tuple(map(OnDevices._make, table))) for kind, table in tables)
            self._needs[key] = Needs(**given, project=project, disk=disk, unfit=frozenset(json.loads(unfit)))
        return self._needs[key]

    def sized(self, job: QueuedJob, ranks: int = 0) -> QueuedJob:
        """With what it asks for by the estimates of its memory. `ranks` are those of its last attempt."""
        if not job.needs.estimates:
            return job
        if not (like := self._sized.get(key := (job.needs, job.min_devices, job.accelerator, job.platform, ranks))):
            like = self._sized[key] = sized(job, self._nodes, self.supplies, ranks)
        return replace(job, needs=like.needs, min_devices=like.min_devices)

    def rooms(self, job: Job) -> dict[str, Rooms]:
        """By their kind, the devices that suit a job that has no estimates."""
        needs = self._queued(job).needs
        return {kind: Rooms(self._nodes, self.supplies, needs, kind) for kind in ("cuda", "cpu")}

    def misplacement(self, job: Job) -> str | None:
        """Why the devices that a job has been given are not those that its estimates ask for."""
        if not (estimated := (needs := self._queued(job).needs).estimated):
            return None
        held = self._session.execute(select(Allocation.worker_id, Allocation.devices).filter_by(job_id=job.id)).all()
        own = {(worker_id, device) for worker_id, devices in held for device in devices}
        offers = [node.offer for node in self._nodes if any((node.id, each) in own for each in node.free)]
        if job.ranks >= estimated.devices and all(suits(offer, needs) for offer in offers):
            return None
        return f"now that its model is known, it is estimated to need {shown_bytes(estimated.total)} on each device"

    def _queued(self, job: Job) -> QueuedJob:
        needs = self.needs(json.dumps(job.needs or {}), job.project, job.disk_bytes or 0, json.dumps(job.unfit or {}))
        return self.sized(
            QueuedJob("", 0, 0, 0, job.devices, job.accelerator, min_devices=job.min_devices, needs=needs)
        )

    def hindrance(self, job: Job) -> Prospects | None:
        """Why no worker and no pool could run the job, even if all were idle. It need not be stored yet."""
        queued = self._queued(job)
        queued = replace(queued, devices=queued.min_devices or queued.devices)
        choice = choose(queued, zones_of(self._nodes, [], [], self.supplies), self.supplies, {}, self.drained)
        return None if choice.zones or choice.pools else choice

    def nodes_and_jobs(self) -> tuple[list[Node], list[RunningJob]]:
        """The usable workers' free devices, and the jobs that hold devices. Ask for the queue's `needs` first."""
        time, is_picky = now(self._session), any(each != ANY for each in self._needs.values())
        held: dict[str, set[int]] = defaultdict(set)
        running: dict[tuple[object, ...], RunningJob] = {}
        zones = {node.id: node.zone for node in self._nodes}
        about = (Job.id, quotas.PRIORITY, Job.submitted_at, Job.state, Job.owner, Job.turn)
        sizes = (Job.stop, Job.ranks, Job.min_devices, Job.devices.label("most"), Job.bounces)
        query = select(Allocation.worker_id, Allocation.devices, Allocation.placed_at, *about, *sizes, *NEEDS).join(Job)
        allocations = self._session.execute(query.order_by(Allocation.first_rank)).all()
        for worker_id, devices, placed_at, job_id, priority, submitted_at, state, owner, turn, *more in allocations:
            stop, ranks, fewest, most, bounces, *needs = cast(list[Any], more)
            held[worker_id].update(devices)
            # Devices on a worker that is leaving belong to no zone, but they count toward their user's limit.
            accelerator, platform, site = zones.get(worker_id, ("", None, None))
            if devices and platform:
                platform = platforms.platform_of(self.workers[worker_id], devices)
            before = running.get(key := (job_id, accelerator, platform, site))
            count = len(devices) + (before.devices if before else 0)
            on = (*(before.on if before else ()), Hold(worker_id, len(devices)))
            standing = job_id, priority, submitted_at, placed_at, count, accelerator, state is State.STOPPING, owner
            own = QueuedJob(job_id, 0, 0, 0, most, accelerator, platform, min_devices=fewest, needs=self.needs(*needs))
            fewest = (own := self.sized(own, ranks)).min_devices
            running[key] = RunningJob(*standing, turn or 0, platform=platform, site=site, needs=own.needs, on=on)
            if fewest and (count == ranks or stop is Stop.RESIZE):  # else it is leaving a worker, to be placed anew
                rests = is_picky and not stop and elastic.is_resting(bounces, time - placed_at)
                room = {"surplus": 0 if rests else max(0, count - fewest), "wanted": most - ranks}
                running[key] = replace(running[key], **room, resizing=stop is Stop.RESIZE)
        nodes = [replace(node, free=tuple(i for i in node.free if i not in held[node.id])) for node in self._nodes]
        return nodes, list(running.values())

    def _nodes_of(self, worker: Worker) -> list[Node]:
        """As if it were idle."""
        return [
            Node(
                worker.id, worker.accelerator, platform, len(sound), tuple(sound), self._offer(worker, platform, sound)
            )
            for platform, sound in platforms.sound_devices(worker).items()
        ]

    def _offer(self, worker: Worker, platform: str, devices: list[int]) -> Offer:
        labels: Json = worker.labels
        if worker.device_platforms and labels.get("gpu") == model_of(worker.platform):
            labels = labels | {"gpu": model_of(platform)}
        return Offer(
            name=worker.name,
            devices=worker.devices,
            labels=labels,
            gpu_memory=min((worker.gpu_memory[each] for each in devices if each < len(worker.gpu_memory)), default=0),
            memory=worker.memory or None,
            cpus=worker.cpus or None,
            disk=worker.disk_bytes,
            runs_own_code=worker.runs_own_code,
            sandbox_fault=worker.sandbox_fault,
            runs_images=bool(worker.runs_images),  # a pool's sample from an earlier release has none
            projects=self._projects.get(worker.token, ()),
        )

    def _supply(self, status: pools.PoolStatus, joined: int, time: float) -> Supply:
        pool, info = status.pool, status.info
        if pool.sample:
            sample = Worker(**pool.sample | {"token": pool.token, "faulty_devices": {}})
            node = max(self._nodes_of(sample), key=lambda node: node.devices)
            offer, accelerator, platform = replace(node.offer, devices=node.devices), node.accelerator, node.platform
        else:
            has_gpus = info.accelerator == "auto" and (info.gpu_memory or "gpu" in info.labels)
            accelerator, platform = "cuda" if has_gpus else info.accelerator, None
            amounts = 0 if accelerator == "cpu" else info.gpu_memory, info.memory, info.cpus
            offer = Offer("", info.devices, info.labels, *amounts, projects=self._projects.get(pool.token, ()))
        return Supply(
            name=pool.name,
            offer=offer,
            room=max(0, info.max_workers - joined),
            coming=len(status.coming),
            detail=next(
                (each.detail for each in sorted(status.coming, key=lambda each: each.since) if each.detail), ""
            ),
            accelerator=accelerator,
            platform=platform,
            fault=pool.fault,
            given_up=time - (pool.failing_since or time) > GIVE_UP_SECONDS,
            silent=status.silent,
        )
