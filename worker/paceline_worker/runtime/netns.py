"""Becomes a command, in a network of its own: `python -I -S netns.py DESCRIPTOR COMMAND...`.

The descriptor's file has the plan, as JSON. Only the standard library is imported, so that it starts in milliseconds.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
MS_BIND = 0x1000
PR_SET_PDEATHSIG = 1
START_SECONDS = 60
RESOLVER = "/etc/resolv.conf"


def call_libc(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")


def _become(user: int, group: int, others: int = 0) -> None:
    """Enter a new user namespace with these ids, and the other new namespaces."""
    maps = {"setgroups": "deny", "uid_map": f"{user} {os.getuid()} 1", "gid_map": f"{group} {os.getgid()} 1"}
    call_libc("unshare", CLONE_NEWUSER | others)
    for name, text in maps.items():
        Path("/proc/self", name).write_text(text)


def _start_pasta(words: list[str]) -> None:
    """Move into new namespaces, and wait until pasta, which stays outside, has connected them."""
    parent, (waiting, moved), (heard, said) = os.getpid(), os.pipe(), os.pipe()
    if not (child := os.fork()):
        # pasta would outlive the job. It must also outlive a service manager's SIGTERM, while the job saves.
        call_libc("prctl", PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGPIPE])
        os.close(moved)
        if not os.read(waiting, 1):
            os._exit(1)
        for ours, standard in ((waiting, 0), (said, 1), (said, 2)):
            os.dup2(ours, standard)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        os.execv(words[0], [*words, "--pid", "/dev/stdout", str(parent)])
    os.close(said)
    _become(0, 0, CLONE_NEWNET | CLONE_NEWNS)
    os.write(moved, b"1")
    complaints = []
    with os.fdopen(heard) as lines:
        for line in map(str.strip, lines):
            if line == str(child):
                return
            complaints += [] if "syslog" in line else [line]
    raise OSError(f"pasta: {'; '.join(complaints)}")


def _replace_resolver(text: str) -> None:
    """Any folder will do to make the file in, as what covers it is gone again at once."""
    call_libc("mount", b"tmpfs", b"/sys", b"tmpfs", 0, None)
    Path("/sys/resolver").write_text(text)
    call_libc("mount", b"/sys/resolver", RESOLVER.encode(), None, MS_BIND, None)
    call_libc("umount", b"/sys")


def _give_up(*_: object) -> None:
    raise OSError(f"pasta did not start within {START_SECONDS} s")


def enter(plan: dict[str, Any]) -> None:
    user, group = os.getuid(), os.getgid()
    signal.signal(signal.SIGALRM, _give_up)
    signal.alarm(START_SECONDS)
    _start_pasta(plan["pasta"])
    signal.alarm(0)
    done = subprocess.run([plan["ip"], "-batch", "-"], input="\n".join(plan["routes"]), capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"ip: {done.stderr.strip()}")
    if plan["resolver"]:
        _replace_resolver(plan["resolver"])
    _become(user, group)  # from here, not even root can change the routes


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and so would the programs that it starts
    with os.fdopen(int(sys.argv[1])) as file:
        try:
            enter(json.load(file))
        except OSError as error:
            sys.exit(f"The sandbox's network cannot be set up: {error}")
    os.execvp(sys.argv[2], sys.argv[2:])
