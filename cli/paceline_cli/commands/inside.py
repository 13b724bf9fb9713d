"""The commands that look inside a running job."""

import os
import re
import signal
import sys
from typing import Annotated

import typer

import paceline
from paceline.errors import PacelineError
from paceline_cli.display import AsJson, plain, print_json, say

RunningId = Annotated[str, typer.Argument(metavar="ID", help="A running job's id.")]
OnWorker = Annotated[str | None, typer.Option(help="One of the job's workers.", show_default="its first")]

NOT_RUN = 255
"""As from ssh, so that it is not taken for the command's own status."""


def stack(job_id: RunningId, as_json: AsJson = False) -> None:
    """Print the Python stack of each of a job's processes, with the innermost call first."""
    from paceline.plane.visits import WorkerStacks

    found = paceline.Client().stacks(job_id)
    if as_json:
        return print_json(found)
    for each in map(WorkerStacks.model_validate, found):
        print(plain(f"Worker {each.worker}" + (f": {each.error}." if each.error else "")))
        for process in each.processes:
            print(*map(plain, ["", f"Process {process.title}: {process.command}", *process.lines()]), sep="\n")
        print()


def exec(
    job_id: RunningId,
    command: Annotated[list[str] | None, typer.Argument(metavar="[-- COMMAND...]", show_default="a shell")] = None,
    worker: OnWorker = None,
) -> None:
    """Run a command in a job's folder, environment and sandbox, and exit with its status.

    It has a terminal if you have one. All that it starts ends with it.
    """
    _end_tidily_on_signals()
    terminal = os.name == "posix" and sys.stdin.isatty() and sys.stdout.isatty()
    try:
        status = paceline.Client().exec(job_id, command or [], worker=worker, stdin=sys.stdin, terminal=terminal)
    except PacelineError as error:
        say(f"error: {error}", style="red")
        status = NOT_RUN
    raise typer.Exit(status)


def forward(
    job_id: RunningId,
    ports: Annotated[str, typer.Argument(metavar="[LOCAL:]PORT", help="A local port of 0 is any free one.")],
    worker: OnWorker = None,
) -> None:
    """Make a port of a job a port of this machine's loopback, until Ctrl-C."""
    if not (found := re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", ports)):
        raise PacelineError(f'write "{ports}" as PORT or LOCAL:PORT, such as 8888 or 9000:8888')
    _end_tidily_on_signals()
    port, local = int(found[2]), int(found[1] or found[2])
    with paceline.Client().forward(job_id, port, local, worker=worker, on_refusal=_warn) as forwarded:
        print(f"http://127.0.0.1:{forwarded.port}", flush=True)
        say(f'That leads to port {port} of {job_id}, on the worker "{forwarded.worker}". Ctrl-C ends it.')
        forwarded.wait()


def _warn(reason: str) -> None:
    say(f"A connection was refused: {reason}.", style="yellow")


def _end_tidily_on_signals() -> None:
    """Else the terminal would stay raw, and the connection open until it lapses."""
    for name in {"SIGHUP", "SIGTERM"} & vars(signal).keys():
        if signal.getsignal(number := getattr(signal, name)) is signal.SIG_DFL:  # nohup's choice stands
            signal.signal(number, lambda number, _: sys.exit(128 + number))
