"""One rank's life: join the others, train, and say how it ended."""

import os
import signal
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from paceline.formats.figures import Figure, stem_of
from paceline_trainers.datasets.cache import Location
from paceline_trainers.engine import Group, Progress, Reporter, Saved, TrainingError
from paceline_trainers.engine.checkpoints import DiskError
from paceline_trainers.engine.errors import PeerLostError
from paceline_trainers.engine.reporter import describe_epoch
from paceline_trainers.jobs import train_job
from paceline_worker.protocol import SHARED_FAULTS, Briefing, send

ALIVE_SECONDS = 0.25


class PipeReporter(Reporter):
    """Every rank says that it lives. Only rank 0 passes on the news, which is the same on all."""

    def __init__(self, descriptor: int, rank: int) -> None:
        self._descriptor = descriptor
        self._rank = rank
        self._lock = threading.Lock()
        self._stop = False
        self._last_sign = 0.0

    def request_stop(self, *_: object) -> None:
        self._stop = True

    def stop_requested(self) -> bool:
        return self._stop

    def send(self, type: str, **fields: Any) -> None:
        with self._lock:
            send(self._descriptor, type, **fields)

    def _news(self, type: str, **fields: Any) -> None:
        if self._rank == 0:
            self.send(type, **fields)

    def alive(self) -> None:
        if (clock := time.monotonic()) - self._last_sign > ALIVE_SECONDS:
            self._last_sign = clock
            self.send("alive")

    def event(self, kind: str, message: str, step: int | None = None) -> None:
        self._news("event", kind=kind, message=message, step=step)

    def figure(self, name: str, step: int, figure: Figure) -> None:
        self._news("figure", name=stem_of(name), step=step, data=figure.as_json())

    def summary(self, values: dict[str, float]) -> None:
        self._news("summary", values=values)

    def contents(self, role: str, contents: dict[str, Any]) -> None:
        self._news("contents", role=role, contents=contents)

    def resolved(self, spec: dict[str, Any]) -> None:
        self._news("resolved", spec=spec)

    def started(self, progress: Progress) -> None:
        self.send("training")
        self._news("started", progress=asdict(progress))

    def progress(self, progress: Progress) -> None:
        self._news("progress", progress=asdict(progress))

    def epoch(self, epoch: int, step: int, seconds: float, values: dict[str, float | None]) -> None:
        self._news("epoch", epoch=epoch, step=step, seconds=seconds, values=values)
        if self._rank == 0:
            print(describe_epoch(epoch, step, seconds, values))

    def checkpoint(self, saved: Saved) -> None:
        self._news("checkpoint", **asdict(saved))


def run_rank(briefing_file: Path, reports: int, listener: int | None) -> None:
    briefing = Briefing.model_validate_json(briefing_file.read_bytes())
    os.chdir(briefing_file.parent)  # whatever own code writes there goes with the attempt's scratch
    reporter = PipeReporter(reports, briefing.rank)
    signal.signal(signal.SIGTERM, reporter.request_stop)
    with suppress(OSError):  # when memory runs out, the kernel is to take a rank and spare the worker
        Path("/proc/self/oom_score_adj").write_text("500")
    try:
        print(f"rank {briefing.rank} of {briefing.ranks}: {briefing.device}, threads {briefing.threads}")
        reporter.send("end", outcome=_train(briefing, reporter, listener))
    except (Exception, SystemExit) as error:
        reporter.send("end", **_verdict(error, briefing))


def _train(briefing: Briefing, reporter: Reporter, listener: int | None) -> str:
    torch.set_num_threads(briefing.threads)
    group = Group(torch.device(briefing.device), briefing.rank, briefing.ranks)
    if briefing.ranks > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", briefing.interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={briefing.interface}")
        if group.device.type == "cpu":
            # Else gloo's polling thread, on waking, takes the core of the thread whose lock it then spins on.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        group.join(briefing.rendezvous.host, briefing.rendezvous.port, briefing.timeout_seconds, listener)
    locations = {
        role: Location(each.name, each.cache, each.files, briefing.limits) for role, each in briefing.datasets.items()
    }
    ending = train_job(
        briefing.spec,
        locations,
        briefing.folder,
        resume=briefing.resume,
        warm_start=briefing.warm_start,
        group=group,
        reporter=reporter,
    )
    return ending.value


def _verdict(error: BaseException, briefing: Briefing) -> dict[str, str | None]:
    if isinstance(error, PeerLostError):
        print(f"lost touch with another rank: {error}")
        return {"outcome": "cut_off", "message": "its ranks lost touch with each other"}
    if isinstance(error, TrainingError) and error.kind in SHARED_FAULTS:
        if briefing.rank:
            return {"outcome": None}
        print(error)
    else:
        traceback.print_exception(error)
    if isinstance(error, TrainingError):
        return {"outcome": "failed", "error_kind": error.kind, "message": str(error)}
    own_code = bool(briefing.spec.factories())
    if isinstance(
        error, DiskError if own_code else DiskError | OSError
    ):  # the machine's fault, so another attempt may do better
        return {"outcome": "lost", "message": str(error)}
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error):
        advice = f"Resume with a chunk_size below {briefing.spec.chunk_size}, or use a smaller network."
        message = f"Rank {briefing.rank} ran out of memory. {advice}"
        return {"outcome": "failed", "error_kind": "out_of_memory", "message": message}
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, ModuleNotFoundError):
        message += ". It is not in the job's code, and no package on the worker has it."
    return {"outcome": "failed", "error_kind": "user_code" if own_code else "internal", "message": message}
