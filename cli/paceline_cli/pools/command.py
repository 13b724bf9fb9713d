"""Pilots that the user's own commands start and stop, such as a cloud's machines.

Either command may take minutes, so it runs detached, and files say how far it is. They outlast the pool's process.
"""

import fcntl
import logging
import os
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from paceline.errors import PacelineError
from paceline.locks import locked
from paceline_cli.pools.backend import TOKEN_VARIABLE, PilotFiles, Recipe, Sighting, last_lines

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 30
"""Before a start that ignores SIGTERM is killed, and before a stop that failed is run again."""
# Its input is a locked file, which it holds while the command runs. It notes its id there, and then the status.
_WATCHER = 'trap : TERM; echo $$ >&0; "$@" </dev/null; echo $? >&0'


class CommandBackend:
    def __init__(self, recipe: Recipe, start: str, stop: str) -> None:
        self._recipe = recipe
        self._commands = {"start": start, "stop": stop}
        self._files = PilotFiles(recipe)
        self._children: list[subprocess.Popen[bytes]] = []

    def check(self) -> None:
        for verb in self._commands:
            self._words(verb)

    def start(self, pilot: str) -> None:
        worker = shlex.join([*self._recipe.command(pilot), "--temporary-home"])
        self._spawn("start", pilot, {TOKEN_VARIABLE: self._recipe.token, "PACELINE_WORKER_COMMAND": worker})

    def pilots(self) -> dict[str, Sighting]:
        self._children = [child for child in self._children if child.poll() is None]
        return {pilot: sighting for pilot in self._files.pilots() if (sighting := self._look(pilot))}

    def stop(self, pilot: str) -> None:
        if _running(start := self._note("start", pilot)):  # it could yet make the machine, so it must end first
            self._note("stop", pilot).touch()
            _signal(start, signal.SIGTERM)
        else:
            self._spawn("stop", pilot, {})

    def output(self, pilot: str) -> str:
        return self._files.output(pilot)

    def _look(self, pilot: str) -> Sighting | None:
        start, stop = self._note("start", pilot), self._note("stop", pilot)
        last = last_lines(self.output(pilot), 1)
        if not stop.exists():
            if _running(start):
                return Sighting("pending", last)
            status = _status(start)
            return Sighting("ended", f"--start exited with status {status}") if status else Sighting("running", last)
        is_overdue = time.time() - stop.stat().st_mtime > PATIENCE_SECONDS
        if _running(start) or _running(stop):
            if is_overdue and _running(start):
                _signal(start, signal.SIGKILL)
            return Sighting("stopping")
        if (status := _status(stop)) == 0:
            self._files.forget(pilot)
            return None
        # The machine may still be running, so it keeps its place among the pool's workers.
        fault = f"--stop failed, and is run until it works: {last}" if status else ""
        if not status or is_overdue:
            if fault:
                log.warning("For %s, %s", pilot, fault)
            self._spawn("stop", pilot, {})
        return Sighting("stopping", fault)

    def _note(self, verb: str, pilot: str) -> Path:
        return self._files.record(pilot).with_suffix(".pilot" if verb == "start" else ".stop")

    def _words(self, verb: str) -> list[str]:
        text = self._commands[verb]
        try:
            words = [text] if Path(text).is_file() else shlex.split(text)
        except ValueError as error:
            raise PacelineError(f"--{verb}: {error}") from None
        if not (words and (program := shutil.which(words[0]) or shutil.which(f"./{words[0]}"))):
            raise PacelineError(f"--{verb}: {text!r} is not a program that can be run; check its path, and chmod +x it")
        return [program, *words[1:]]

    def _spawn(self, verb: str, pilot: str, variables: dict[str, str]) -> None:
        command = ["/bin/sh", "-c", _WATCHER, "sh", *self._words(verb)]
        environment = self._recipe.environment() | variables | {"PACELINE_PILOT": pilot}
        with self._note(verb, pilot).open("w") as note, self._files.log(pilot).open("a") as out:
            fcntl.flock(note, fcntl.LOCK_EX)
            self._children.append(
                subprocess.Popen(command, env=environment, stdin=note, stdout=out, stderr=out, start_new_session=True)
            )


def _running(note: Path) -> bool:
    try:
        with locked(note, wait=False):
            return False
    except BlockingIOError:
        return True


def _signal(note: Path, number: int) -> None:
    with suppress(IndexError, ProcessLookupError):
        os.killpg(int(note.read_text().split()[0]), number)


def _status(note: Path) -> int | None:
    """None if the command was cut short, as by a reboot."""
    words = note.read_text().split()
    return int(words[1]) if len(words) > 1 else None
