"""Runs a reader of users' files in a child process, so that nothing it does to memory or time can harm its caller.

The child has no credentials and is given no file. It asks its parent for each range of bytes, and both speak JSON.
"""

import json
import os
import pkgutil
import resource
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Generator
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

from paceline.errors import NO_ROOM, printable
from paceline.formats.files.streams import BLOCK_BYTES, DataError, ExpansionError, Opener, seekable

MAX_MESSAGE_BYTES = 1 << 25
WAITING_FACTOR = 10
"""A child that waits for a core or for the object store is killed after this many times its CPU time."""

_INHERITED = ("HOME", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH")
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # each thread's stack counts as memory


class Allowance(NamedTuple):
    memory_bytes: int
    cpu_seconds: int
    file_bytes: int
    """Of the largest file that it may write."""


class ReaderDiedError(DataError):
    """A reader used up its allowance, or crashed."""


_ERRORS = {kind.__name__: kind for kind in (ExpansionError, ReaderDiedError)}


def isolated(
    reader: Callable[..., Any],
    names: Collection[str],
    open_file: Opener,
    allowance: Allowance,
    take: Callable[[Any], object] = lambda _: None,
    **options: Any,
) -> Any:
    """What `reader(names, open_file, **options)` returns in a child process. It is a function of a module.

    If it is a generator, `take` is given each thing that it yields.
    """
    command = [sys.executable, "-P", "-B", "-m", __name__]
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ} | _ONE_THREAD
    pipe, task = subprocess.PIPE, [f"{reader.__module__}:{reader.__name__}", list(names), options, allowance]
    with (
        suppress(BrokenPipeError),
        # In a session of its own, Ctrl-C does not reach it. It ends by itself when its pipes close.
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment, start_new_session=True
        ) as child,
        ExitStack() as stack,
    ):
        assert child.stdin
        assert child.stdout
        stack.callback(child.kill)
        deadline = threading.Timer(WAITING_FACTOR * allowance.cpu_seconds, child.kill)
        deadline.daemon = True
        deadline.start()
        stack.callback(deadline.cancel)
        opened = cache(lambda name: stack.enter_context(open_file(name)))
        _send(child.stdin, task)
        while message := _receive(child.stdout):
            match message:
                case ["size", name] if name in names:
                    _send(child.stdin, opened(name).seek(0, os.SEEK_END))
                case ["read", name, start, stop] if name in names:
                    opened(name).seek(start)
                    block = opened(name).read(min(stop - start, BLOCK_BYTES))
                    _send(child.stdin, len(block), block)
                case ["yielded", value]:
                    take(value)
                case ["returned", value]:
                    return value
                case ["raised", kind, text]:
                    raise _ERRORS.get(kind, DataError)(printable(text))
                case ["full", code]:
                    raise OSError(code, os.strerror(code))
    limits = f"{allowance.memory_bytes >> 20:,} MiB of memory or {allowance.cpu_seconds:,} s"
    raise ReaderDiedError(f"{min(names)} cannot be read: its reader crashed, or needed more than {limits}")


def _send(pipe: IO[bytes], message: object, payload: bytes = b"") -> None:
    pipe.writelines([json.dumps(message).encode(), b"\n", payload])
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Any:
    """None if the other side has died."""
    line = pipe.readline(MAX_MESSAGE_BYTES)
    return json.loads(line) if line.endswith(b"\n") else None


def _confine(allowance: Allowance) -> None:
    kinds = (resource.RLIMIT_DATA, resource.RLIMIT_CPU, resource.RLIMIT_FSIZE, resource.RLIMIT_CORE)
    for kind, most in zip(kinds, (*allowance, 0), strict=True):
        with suppress(ValueError):  # the parent's own limit is lower
            resource.setrlimit(kind, (most, most))
    with suppress(OSError):  # if the machine runs short all the same, the kernel takes this process first
        Path("/proc/self/oom_score_adj").write_text("1000")


def _serve(incoming: IO[bytes], outgoing: IO[bytes]) -> None:
    def ask(*request: object) -> int:
        _send(outgoing, request)
        return int(_receive(incoming))

    def open_file(name: str) -> IO[bytes]:
        return seekable(lambda start, stop: incoming.read(ask("read", name, start, stop)), ask("size", name))

    reader, names, options, allowance = _receive(incoming)
    _confine(Allowance(*allowance))
    try:
        if isinstance(found := pkgutil.resolve_name(reader)(names, open_file, **options), Generator):
            for each in found:
                _send(outgoing, ["yielded", each])
            found = None
        _send(outgoing, ["returned", found])
    except DataError as error:
        _send(outgoing, ["raised", type(error).__name__, str(error)])
    except Exception as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            _send(outgoing, ["full", error.errno])
        elif not isinstance(error, MemoryError):
            _send(outgoing, ["raised", ReaderDiedError.__name__, f"{min(names)} cannot be read: {error!r}"])


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not be taken for an answer
    _serve(sys.stdin.buffer, answers)
