"""Runs each check in a process of its own, so that one that hangs or crashes is a finding like any other."""

import os
import signal
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, Literal, NamedTuple

from paceline.errors import PacelineError

SECONDS = 60
"""The first CUDA context on a host of many GPUs can take a large part of this."""


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed"]
    message: str

    def __str__(self) -> str:
        return f"{self.status:8} {self.check:13} {self.message}"


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], str]
    """Says what it found, or raises."""
    remedy: str
    required: bool = True
    """If not, a failure is only a warning."""


class CheckError(PacelineError):
    """A failure whose message already has the remedy."""


def run_checks(checks: Sequence[Check], seconds: float = SECONDS) -> Iterator[Finding]:
    """Run them all at the same time. The findings keep their order."""
    results = dict(as_completed([check.run for check in checks], seconds))
    for index, check in enumerate(checks):
        if not isinstance(result := results[index], PacelineError):
            yield Finding(check.name, "ok", result)
            continue
        message = str(result) if isinstance(result, CheckError) else f"{str(result).rstrip('.')}. {check.remedy}"
        yield Finding(check.name, "failed" if check.required else "warning", message)


def as_completed(
    calls: Sequence[Callable[[], Any]], seconds: float = SECONDS
) -> Generator[tuple[int, Any], None, None]:
    """Each call's position and its result, or a PacelineError that says why it has none."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        pending: dict[Any, int] = {_fork(call, stack): index for index, call in enumerate(calls)}
        while pending and (ready := wait(pending, max(0, deadline - time.monotonic()))):
            for receiver in ready:
                yield pending.pop(receiver), _receive(receiver)
    for index in pending.values():
        yield index, PacelineError(f"The check did not end within {seconds:g} s")


def _fork(work: Callable[[], Any], stack: ExitStack) -> Connection:
    receiver, sender = Pipe(duplex=False)
    if not (pid := os.fork()):
        try:
            os.setpgid(0, 0)
            os.dup2(2, 1)  # NCCL logs to stdout, which is for the findings
            sender.send(_result_of(work))
        finally:
            os._exit(0)
    sender.close()
    with suppress(OSError):  # both sides do this, so that the group exists whichever runs first
        os.setpgid(pid, pid)
    stack.callback(_kill, pid)
    return stack.enter_context(receiver)


def _kill(pid: int) -> None:
    """It is not awaited, as multiprocessing would: a process that is stuck in a driver outlives SIGKILL."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _receive(receiver: Any) -> Any:
    try:
        return receiver.recv()
    except EOFError:
        return PacelineError("The check's process crashed")


def _result_of(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except CheckError as error:
        return error
    except Exception as error:
        return PacelineError(str(error).strip().partition("\n")[0] or type(error).__name__)
