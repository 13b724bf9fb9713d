"""A script's connection to its job: lines of JSON, to the address in PACELINE_CONTROL."""

from __future__ import annotations

import json
import os
import socket
import sys
from contextlib import suppress

_idle: list[socket.socket] = []
"""A call takes one for itself, so that threads and signal handlers need no lock."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def greet() -> None:
    """Let the job know that the script has this library, and so may come to say when its folder is whole."""
    if address := os.environ.get("PACELINE_CONTROL"):
        with suppress(OSError):
            _connect(address).close()


def tell(operation: str, **fields: object) -> None:
    _send(operation, fields, answered=False)


def ask(operation: str, **fields: object) -> bool:
    return _send(operation, fields, answered=True)


def encode(operation: str, **fields: object) -> bytes:
    return json.dumps({"op": operation, **fields}).encode() + b"\n"


def _send(operation: str, fields: dict[str, object], answered: bool) -> bool:
    if not (address := os.environ.get("PACELINE_CONTROL")):
        return False
    rank, world_size = _place()
    line = encode(operation, rank=rank, world_size=world_size, **fields)
    try:
        try:
            connection = _idle.pop()
        except IndexError:
            connection = _connect(address)
        connection.sendall(line)
        answer = connection.recv(1) if answered else b"0"
    except OSError:  # the attempt is over, and this process is about to be killed
        return False
    if answer:
        _idle.append(connection)
    return answer == b"1"


def _connect(address: str) -> socket.socket:
    host, port, token = address.split(":")
    connection = socket.create_connection((host, int(port)), timeout=None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(f"{token} script\n".encode())
    return connection


def _place() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return int(os.environ.get("PET_NODE_RANK", 0)), int(os.environ.get("PET_NNODES", 1))
