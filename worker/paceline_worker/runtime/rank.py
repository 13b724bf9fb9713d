"""One rank's life: run the workload's function, and say how it ended."""

import os
import pkgutil
import re
import signal
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from paceline.errors import NO_ROOM
from paceline.spec import WorkloadSpec, parse_job
from paceline.states import Outcome
from paceline_worker.health import is_device_fault
from paceline_worker.limits import cgroups
from paceline_worker.messages import Ended, RankChannel
from paceline_worker.processes import Rank, RankConfig
from paceline_worker.status import describe
from paceline_worker.workloads.scripts.startup import allow_tracing

_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator|_STATUS_ALLOC_FAILED|(?i:CUDA (error: |failure \d* ?')?out of memory)"
)


def run_rank(config_file: Path, reports: int, sockets: Sequence[int]) -> None:
    config = RankConfig.model_validate_json(config_file.read_bytes())
    config_file.unlink()  # it has the job's secrets
    cgroups.enter(config.cgroups)
    named, pid = dict(zip(config.sockets, sockets, strict=True)), os.getpid()
    rank = Rank(config.rank, config.launch, RankChannel(reports), named.get("listener"), named.get("door"))
    _prepare_process(rank)
    spec = parse_job(rank.launch.spec)
    try:
        ended = pkgutil.resolve_name(config.function)(rank)
    except BaseException as error:
        if os.getpid() != pid:  # a child that own code forked, which does not speak for the rank
            raise
        with suppress(Exception):  # own code may have closed or replaced the stream
            traceback.print_exception(error)
        ended = classify(error, rank, spec)
    rank.channel.send(ended)


def _prepare_process(rank: Rank) -> None:
    os.chdir(rank.launch.scratch)
    allow_tracing()
    torch.set_num_threads(rank.launch.threads)
    with suppress(OSError):  # when memory runs out, the kernel is to take a rank and spare the worker
        Path("/proc/self/oom_score_adj").write_text("500")

    def let_sigterm_kill() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    signal.signal(signal.SIGTERM, lambda *_: setattr(rank.channel, "stop_requested", True))
    # multiprocessing and DataLoader end their children with SIGTERM, which must not meet our handler there. It is
    # blocked during the fork, or one that came before the child has dropped the handler would be lost.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM]),
        after_in_child=let_sigterm_kill,
    )


def classify(error: BaseException, rank: Rank, spec: WorkloadSpec) -> Ended:
    """Whose fault an error is: the device's, the machine's or the job's. That decides whether the job is retried."""
    if ended := device_error(error, rank):
        return ended
    own_code, message = bool(spec.factories()), describe(error)
    if isinstance(error, OSError) and not own_code:
        return Ended(outcome=Outcome.UNFIT if error.errno in NO_ROOM else Outcome.LOST, message=str(error))
    if isinstance(error, ModuleNotFoundError):
        message += ". It is not in the job's code, and no package on the worker has it."
    return Ended(outcome=Outcome.FAILED, error_kind="user_code" if own_code else "internal", message=message)


def device_error(error: BaseException, rank: Rank) -> Ended | None:
    """The ending for an error that comes down to a faulty device or to a lack of memory, however it is wrapped."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and not any(cause is each for each in seen):
        seen.append(cause)
        if is_device_fault(text := describe(cause)):
            return Ended(outcome=Outcome.DEVICE_FAULT, message=next(filter(is_device_fault, text.splitlines())))
        if isinstance(cause, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(text):
            first_line = text.splitlines()[0]
            advice = parse_job(rank.launch.spec).memory_advice(rank.footprint)  # with what it has decided
            message = f"Rank {rank.number} ran out of memory; {advice}. The error was {first_line}"
            return Ended(outcome=Outcome.FAILED, error_kind="out_of_memory", message=message)
        cause = cause.__cause__
    return None
