"""A script's `sitecustomize`. Any Python from 3.8 may run this, with no Paceline.

It lets py-spy read the process and, for a job on one worker, keeps torch's TCPStore on loopback. The store has no
password, and listens on every interface whatever its host is, unless it is handed a socket. Neither torchrun nor
`init_process_group` has a setting for that.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

LOOPBACK = "127.0.0.1"
ON_ONE_WORKER = "on-one-worker"
"""A file beside this one."""
YAMA = "/proc/sys/kernel/yama"
PR_SET_PTRACER, PR_SET_PTRACER_ANY = 0x59616D61, -1
_HERE = os.path.dirname(__file__)  # noqa: PTH120 - pathlib is slow to import


def allow_tracing() -> None:
    """With Yama, as on Ubuntu, only an ancestor may read a process, unless it or each fork of it says otherwise."""

    def allow() -> None:
        with suppress(ImportError):
            import ctypes

            ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_long(PR_SET_PTRACER_ANY), 0, 0, 0)

    if os.access(YAMA, os.F_OK):
        allow()
        os.register_at_fork(after_in_child=allow)


def _is_this_machine(host: str) -> bool:
    import socket

    try:
        family, *_, address = socket.getaddrinfo(host, 0)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True


def _confine(store: Any) -> None:
    create = store.__init__

    def on_loopback(self: Any, *arguments: Any, **options: Any) -> None:
        import socket

        options.update(zip(("host_name", "port", "world_size", "is_master"), arguments))  # noqa: B905
        if _is_this_machine(options["host_name"]):
            options["host_name"] = LOOPBACK
            if options.get("is_master") and options.get("master_listen_fd") is None:
                try:
                    listener = socket.create_server((LOOPBACK, options["port"]), backlog=4096)
                    options.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
                except OSError:  # a store of this process has the port and shares it, or else torch says what is wrong
                    pass
        options.update(zip(("timeout", "wait_for_workers", "multi_tenant"), arguments[4:]))  # noqa: B905
        create(self, **options)

    if "master_listen_fd" in (create.__doc__ or ""):  # from torch 2.1
        store.__init__ = on_loopback


class _AwaitingTorch:
    """torch defines the store just before it imports the module that first uses it."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name == "torch.distributed.distributed_c10d":
            _confine(sys.modules["torch._C._distributed_c10d"].TCPStore)
        return None


def _run_the_one_that_this_hides() -> None:
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if folder != _HERE])
    if spec and spec.loader:
        module: ModuleType = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    allow_tracing()
    if os.access(f"{_HERE}/{ON_ONE_WORKER}", os.F_OK):
        sys.meta_path.insert(0, _AwaitingTorch())
    _run_the_one_that_this_hides()
