"""Starts a visitor's command, or dials the job's ports, from among the job's own processes.

A script's keeper or a trainer's fork server starts it, so it has the job's sandbox, network and limits, and nothing of
the worker's ever enters those. Its stdin is a socket. Requests come there as files of JSON, and it hands descriptors
back. When that closes, it kills all that it has started. It imports nothing that needs more than the standard library.
"""

import ctypes
import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys
import termios
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any

from paceline_worker.runtime.netns import call_libc
from paceline_worker.workloads.scripts import keeper

_PROGRAM = f"import sys; sys.path.append(sys.argv[1]); from {__name__} import main; main()"
COMMAND = [sys.executable, "-I", "-S", "-c", _PROGRAM, str(Path(__file__).parents[2])]
NS_GET_USERNS = 0xB701
PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 24, 38
LISTENING = "0A"
_WAYS_TO = {"0.0.0.0": [["127.0.0.1"]], "::": [["::1"], ["127.0.0.1", "0.0.0.0"]]}
"""For a listener on every address: each one to dial, with any other at which a stranger would get the call."""

Request = dict[str, Any]


def knock(door: socket.socket, stdin: int) -> None:
    """For the worker: have the process behind that door start a porter."""
    door.setblocking(False)
    socket.send_fds(door, [b"\0".join(map(os.fsencode, COMMAND))], [stdin])


def main() -> None:
    keeper.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    worker = socket.socket(fileno=0)
    try:
        while descriptors := socket.recv_fds(worker, 1, 1)[1]:
            with os.fdopen(descriptors[0]) as file:
                request = json.load(file)
            if (pids := request["pids"]) is None:
                pids = [int(each.name) for each in Path("/proc").glob("[0-9]*")]
            try:
                _dial(worker, request["port"], pids) if "port" in request else _run(worker, request, pids)
            except (OSError, subprocess.SubprocessError) as error:
                _answer(worker, error=getattr(error, "strerror", None) or str(error))
    finally:
        keeper.kill_descendants()
        os._exit(0)  # a traceback would go to the job's log


def _answer(worker: socket.socket, descriptors: Sequence[int] = (), **fields: object) -> None:
    socket.send_fds(worker, [json.dumps(fields).encode()], descriptors)


def _run(worker: socket.socket, request: Request, pids: list[int]) -> None:
    folder, shape, image = request["folder"], request["terminal"], request["image"]
    inhabitant = image and _inhabitant(pids, image["mark"])
    variables = image["variables"] | _variables_of(inhabitant) if image else dict(os.environ)
    if shape:
        master, slave = os.openpty()
        termios.tcsetwinsize(master, (shape["rows"], shape["columns"]))
        ours, theirs, variables["TERM"] = [master], [slave] * 3, shape["term"]
    else:
        (stdin, feeding), (output, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
        ours, theirs = [feeding, output, errors], [stdin, stdout, stderr]
    _answer(worker, ours)
    for descriptor in ours:
        os.close(descriptor)

    def prepare() -> None:
        if shape:
            fcntl.ioctl(0, termios.TIOCSCTTY)
        if inhabitant:
            _join(inhabitant)
        os.chdir(folder)

    wakeups, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    options = dict(zip(("stdin", "stdout", "stderr"), theirs, strict=True))
    started = _start(request["command"], env=variables | {"PWD": folder}, preexec_fn=prepare, **options)
    for descriptor in set(theirs):
        os.close(descriptor)
    status = started if isinstance(started, int) else _wait(started.pid, worker, wakeups)
    keeper.kill_descendants()
    _answer(worker, status=status)


def _start(command: list[str], **options: Any) -> "subprocess.Popen[bytes] | int":
    """The process, or else a shell's status for one that cannot start."""
    for words in [command] if command else [["bash"], ["sh"]]:
        try:
            return subprocess.Popen(words, start_new_session=True, **options)
        except FileNotFoundError:
            status, reason = 127, "command not found"
        except OSError as error:
            status, reason = 126, str(error.strerror)
    os.write(options["stderr"], f"{words[0][:1000]}: {reason}\n".encode())
    return status


def _wait(pid: int, worker: socket.socket, wakeups: int) -> int:
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == pid:
                return code if (code := os.waitstatus_to_exitcode(ended[1])) >= 0 else 128 - code
        if worker.fileno() in select.select([worker.fileno(), wakeups], [], [])[0]:
            sys.exit()
        os.read(wakeups, 4096)


def _inhabitant(pids: list[int], mark: str) -> Path:
    """The job's oldest process in its image. A second Apptainer would not see what the job has written there."""
    found = []
    for process in (Path("/proc", str(pid)) for pid in pids):
        with suppress(OSError):
            if (process / "root" / mark).exists():
                born = int((process / "stat").read_text(errors="replace").rpartition(")")[2].split()[19])
                found.append(("PACELINE_JOB" not in _variables_of(process), born, process))
    if not found:
        raise OSError("no process of the job's runs in its image just now")
    return min(found)[2]


def _variables_of(process: Path) -> dict[str, str]:
    pairs = (each.partition("=") for each in os.fsdecode((process / "environ").read_bytes()).split("\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def _join(process: Path) -> None:
    """Take a process's view of the files, and give up the rights that come with its user namespace."""
    mounts, user, root = (os.open(process / name, os.O_RDONLY) for name in ("ns/mnt", "ns/user", "root"))
    ours, owner = Path("/proc/self/ns/user").stat().st_ino, fcntl.ioctl(mounts, NS_GET_USERNS)
    if os.fstat(owner).st_ino != ours:
        call_libc("setns", owner, 0)
    call_libc("setns", mounts, 0)
    if not os.path.sameopenfile(user, owner):
        call_libc("setns", user, 0)
    os.fchdir(root)
    os.chroot(".")
    call_libc("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    for capability in range(64):  # the kernel refuses those past its last
        ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, capability, 0, 0, 0)


def _dial(worker: socket.socket, port: int, pids: list[int]) -> None:
    """The listeners are looked at again afterwards, as the job's may have given way to another's meanwhile."""
    own, listeners = set(_sockets(pids)), dict(_listeners(port))
    foreign = {str(address) for inode, address in listeners.items() if inode not in own}
    for bound in (address for inode, address in listeners.items() if inode in own):
        for address, *others in _WAYS_TO.get(str(bound), [[str(bound)]]):
            if foreign.isdisjoint([str(bound), address, *others]):
                with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as dialled:
                    dialled.settimeout(10)
                    dialled.connect((address, port))
                    if dict(_listeners(port)).keys() <= listeners.keys():
                        return _answer(worker, [dialled.fileno()])
    raise OSError(f"no process of the job's listens on port {port}")


def _sockets(pids: list[int]) -> Iterator[str]:
    for pid in pids:
        with suppress(OSError):
            for descriptor in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    yield str(descriptor.readlink())


def _listeners(port: int) -> Iterator[tuple[str, IPv4Address | IPv6Address]]:
    """Each socket's name in /proc, with its address. The kernel lists them before all connections."""
    for table in filter(Path.exists, (Path("/proc/self/net/tcp"), Path("/proc/self/net/tcp6"))):
        with table.open() as lines:
            next(lines)
            for words in map(str.split, lines):
                if words[3] != LISTENING:
                    break
                host, _, number = words[1].partition(":")
                if int(number, 16) == port:
                    parts = (int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8))
                    yield f"socket:[{words[9]}]", ip_address(b"".join(parts))
