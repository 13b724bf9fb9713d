"""The training workload within a rank: it joins the other ranks, runs the engine, and passes on its reports."""

import ctypes
import itertools
import os
import time
import traceback
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch

from paceline.formats.figures import Figure, stem_of
from paceline.spec import JobSpec
from paceline.spec.decisions import Decisions, laid_over
from paceline.spec.training.memory import Footprint
from paceline.states import Outcome, reaches
from paceline_trainers.data.cache import Location
from paceline_trainers.engine import Group, Progress, Reporter, Saved, TrainingError
from paceline_trainers.engine.checkpoint_writer import DiskError
from paceline_trainers.engine.compile.kernels import KernelFolders
from paceline_trainers.engine.errors import PeerLostError
from paceline_trainers.engine.reporting.reporter import describe_epoch
from paceline_trainers.jobs import train_job
from paceline_worker import messages
from paceline_worker.inputs.served import ServedFiles
from paceline_worker.messages import Ended
from paceline_worker.processes import Rank
from paceline_worker.runtime.rank import device_error
from paceline_worker.workload import Launch

ALIVE_SECONDS = 0.25
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
SHARED_FAULTS = ("diverged", "time_limit")
"""Errors that every rank raises at once. Rank 0 reports them, when its last checkpoint is written."""


class ChannelReporter(Reporter):
    def __init__(self, rank: Rank) -> None:
        self._rank, self._channel = rank, rank.channel
        self._first = rank.number == 0
        self._pause_at = rank.launch.pause_at
        self._alive_at = 0.0
        self._serials = itertools.count(1)

    def stop_requested(self) -> bool:
        return self._channel.stop_requested

    def _send(self, message: messages.Message) -> None:
        if self._first:  # all ranks are told the same
            self._channel.send(message)

    def alive(self) -> None:
        if (clock := time.monotonic()) - self._alive_at > ALIVE_SECONDS:
            self._alive_at = clock
            self._channel.send(messages.Alive())

    def event(self, kind: str, message: str, step: int | None = None) -> None:
        self._send(messages.EventReport(kind=kind, message=message, step=step))

    def figure(self, name: str, step: int, figure: Figure) -> None:
        self._send(messages.ArtifactReport(name=stem_of(name), step=step, data=figure.as_json()))

    def summary(self, values: dict[str, float]) -> None:
        self._send(messages.SummaryReport(values=dict(values)))

    def contents(self, role: str, contents: dict[str, Any]) -> None:
        self._send(messages.DatasetReport(role=role, contents=contents))

    def decided(self, decided: Decisions) -> None:
        self._rank.launch.spec.update(laid_over(self._rank.launch.spec, decided))
        self._send(messages.DecisionsReport(decided=decided))

    def built(self, footprint: Footprint) -> None:
        self._rank.footprint = footprint

    def started(self, progress: Progress) -> None:
        print(f"threads {torch.get_num_threads()}")
        self._channel.send(messages.Started(progress=messages.ProgressReport(**asdict(progress))))

    def compiling(self, is_busy: bool) -> None:
        self._channel.send(messages.Compiling(is_busy=is_busy))

    def keep_step(self, name: str) -> None:
        self._channel.send(messages.StepReport(name=name))

    def progress(self, progress: Progress) -> None:
        self._send(messages.ProgressReport(**asdict(progress)))

    def epoch(self, epoch: int, step: int, seconds: float, values: dict[str, float | None]) -> None:
        self._send(messages.MetricsReport(step=step, epoch=epoch, seconds=seconds, values=values, ends_epoch=True))
        if self._pause_at and reaches(self._pause_at, epoch, values):
            self._channel.stop_requested = True
        if self._first:
            print(describe_epoch(epoch, step, seconds, values))

    def checkpoint(self, saved: Saved) -> None:
        """Each worker's first rank reports what all of that worker's ranks wrote."""
        neighbours = self._rank.launch.devices
        if self._rank.number != min(neighbours):
            return
        fields = asdict(saved)
        details = {
            "steps_per_epoch": fields.pop("steps_per_epoch"),
            "best": (best := fields.pop("best")) and best.model_dump(),
        }
        if sharding := fields.pop("sharding"):
            details["sharding"], elsewhere = sharding.model_dump(), sharding.files_beside(neighbours)
            fields["files"] = {name: file for name, file in saved.files.items() if name not in elsewhere}
            fields["shard"] = messages.ShardOfCheckpoint(serial=next(self._serials), of_ranks=True)
        self._channel.send(messages.CheckpointReport(**fields, details=details))


def location_of(launch: Launch, role: str) -> Location:
    dataset = launch.datasets[role]
    ranged = ServedFiles(dataset.streamed) if dataset.streamed else None
    folder = None if role == "code" else dataset.folder
    return Location(dataset.name, dataset.cache, dataset.files, launch.limits, ranged=ranged, folder=folder)


def train(rank: Rank) -> Ended:
    launch, spec = rank.launch, JobSpec.model_validate(rank.launch.spec)
    print(f"rank {rank.number} of {launch.world_size}: {rank.device}")
    locations = {role: location_of(launch, role) for role in launch.datasets}
    reporter = ChannelReporter(rank)
    if spec.shard_weights and launch.world_size > 1 and rank.device == "cpu":
        _give_back_large_blocks()
    try:
        ending = train_job(
            spec,
            locations,
            launch.checkpoints,
            resume=launch.resume,
            warm_start=launch.warm_start,
            group=join_group(rank),
            reporter=reporter,
            kernels=KernelFolders(launch.kernels, launch.stored_steps, reporter.keep_step),
            lineage=launch.lineage,
        )
    except (PeerLostError, DiskError, TrainingError) as error:
        return device_error(error, rank) or ending_for(error, rank.number)
    return Ended(outcome=Outcome(ending.value))


def _give_back_large_blocks() -> None:
    """In glibc's heap, each layer that was gathered and freed would leave a hole, and in the end the whole model's."""
    with suppress(AttributeError):  # another C library
        for option, size in ((M_MMAP_THRESHOLD, 2 << 20), (M_TRIM_THRESHOLD, 32 << 20)):
            ctypes.CDLL(None).mallopt(option, size)


def join_group(rank: Rank) -> Group:
    launch = rank.launch
    group = Group(torch.device(rank.device), rank.number, launch.world_size)
    if launch.world_size > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", launch.interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={launch.interface}")
        if group.device.type == "cpu":
            # Else gloo's polling thread, on waking, takes the core of the thread whose lock it then spins on.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        shares_gpu = len(set(launch.devices.values())) < len(launch.devices)
        group.join(launch.rendezvous.host, launch.rendezvous.port, launch.timeout_seconds, rank.listener, shares_gpu)
    return group


def ending_for(error: PeerLostError | DiskError | TrainingError, rank: int) -> Ended:
    if isinstance(error, PeerLostError):
        print(f"lost touch with another rank: {error}")
        return Ended(outcome=Outcome.CUT_OFF, message=f"its ranks lost touch with each other ({error})")
    if isinstance(error, TrainingError) and error.kind in SHARED_FAULTS:
        if rank:
            return Ended(outcome=None)
        print(error)
    else:
        traceback.print_exception(error)
    if isinstance(error, TrainingError):
        return Ended.model_validate({"outcome": Outcome.FAILED, "error_kind": error.kind, "message": str(error)})
    return Ended(outcome=Outcome.LOST, message=str(error))
