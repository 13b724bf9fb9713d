"""Runs a command, and leaves none of its processes behind: `python -I -S keeper.py [--door DESCRIPTOR] COMMAND...`.

A byte on stdin asks the command to stop, and the end of stdin kills it. The exit status is the command's, as a shell
gives it. For the door, see `admit`. Only the standard library is imported, so that it starts in milliseconds.
"""

import ctypes
import os
import select
import signal
import sys
import time
from contextlib import suppress

PR_SET_CHILD_SUBREAPER = 36
DRAIN_SECONDS = 1.0
"""How long a program that reads a pipe has to finish, once nothing writes to the pipe."""
FULL_SECONDS = 3.0
"""A sandbox's /dev/shm goes with its keeper. If a command has died of filling it, the watchdog needs time to see so."""
_USUAL_SIGNALS = (signal.SIGINT, signal.SIGPIPE, signal.SIGQUIT, signal.SIGTERM, signal.SIGXFSZ)


def adopt_orphans() -> None:
    """A process whose parent dies becomes this one's child, even if it has made itself a daemon."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def admit(door: int) -> bool:
    """Start the program that the worker names on this socket, with the stdin that it sends. False once it has gone."""
    import socket

    with socket.socket(fileno=os.dup(door)) as worker:
        message, descriptors, _, _ = socket.recv_fds(worker, 1 << 16, 1)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
        words, stdin = message.split(b"\0"), (os.POSIX_SPAWN_DUP2, descriptor, 0)
        with suppress(OSError):
            os.posix_spawn(words[0], words, os.environ, file_actions=[stdin], setsid=True, setsigdef=_USUAL_SIGNALS)
        os.close(descriptor)
    return bool(message)


def _processes() -> list[str]:
    return list(filter(str.isdigit, os.listdir("/proc")))  # noqa: PTH208 - pathlib is slow to import


def _children() -> set[int]:
    found = set()
    for name in _processes():
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:  # noqa: PTH123
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(name))
    return found


def _pipe(process: object, descriptor: int) -> str | None:
    with suppress(OSError):
        target = os.readlink(f"/proc/{process}/fd/{descriptor}")  # noqa: PTH115
        return target if target.startswith("pipe:") else None
    return None


def _fed(pids: set[int]) -> set[int]:
    """Those that read what another program prints, as `tee` does. To end one first would break that program's save."""
    inputs = {pid: pipe for pid in pids if (pipe := _pipe(pid, 0))}
    outputs = {_pipe(name, descriptor) for name in _processes() for descriptor in (1, 2)} if inputs else set()
    return {pid for pid, pipe in inputs.items() if pipe in outputs}


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


def kill_descendants() -> None:
    """One generation at a time, as each that dies hands its children up."""
    while children := _children():
        _signal(children, signal.SIGKILL)
        for pid in children:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _start(command: list[str]) -> int:
    no_input = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    try:
        return os.posix_spawnp(
            command[0], command, os.environ, file_actions=no_input, setsid=True, setsigdef=_USUAL_SIGNALS
        )
    except OSError as error:
        print(f"{command[0]}: {'command not found' if isinstance(error, FileNotFoundError) else error.strerror}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def main(command: list[str]) -> int:
    adopt_orphans()
    doors = []
    if command[0] == "--door":
        doors, command = [int(command[1])], command[2:]
        os.set_inheritable(doors[0], False)
    wakeups, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    first, code, stopping, told = _start(command), None, False, set[int]()
    spared_until: dict[int, float] = {}
    # After a request to stop, a shell dies at once, while the program that it started may still be saving.
    while code is None or (stopping and _children()):
        ready = select.select([0, wakeups, *doors], [], [], 0.05 if stopping else None)[0]
        doors = [each for each in doors if each not in ready or admit(each)]
        if wakeups in ready:
            os.read(wakeups, 4096)
        if 0 in ready and not (stopping := bool(os.read(0, 100))):
            break
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(ended[1]) if ended[0] == first else code
        if stopping:  # a process is told once its parent has gone, so a launcher can pass the signal on in its own way
            untold, clock = _children() - told, time.monotonic()
            spared_until |= dict.fromkeys(_fed(untold), clock + DRAIN_SECONDS)
            _signal(due := {pid for pid in untold if spared_until.get(pid, 0) < clock}, signal.SIGTERM)
            told |= due
    kill_descendants()
    with suppress(OSError):
        if code and not stopping and not os.statvfs("/dev/shm").f_bavail:
            time.sleep(FULL_SECONDS)
    return 128 + signal.SIGKILL if code is None else code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
