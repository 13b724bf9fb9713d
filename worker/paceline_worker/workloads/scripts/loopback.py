"""Keeps torch's TCPStore on loopback. A job on one worker gets this file as its `sitecustomize`.

The store has no password, and listens on every interface whatever its host is, unless it is handed a socket. Neither
torchrun nor `init_process_group` has a setting for that. Any Python from 3.8 may run this, with no Paceline.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

LOOPBACK = "127.0.0.1"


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
    here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib is slow to import
    spec = PathFinder.find_spec("sitecustomize", [folder for folder in sys.path if folder != here])
    if spec and spec.loader:
        module: ModuleType = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AwaitingTorch())
    _run_the_one_that_this_hides()
