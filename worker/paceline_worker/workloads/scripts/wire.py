"""The lines of JSON that pass between the coordinator and its agents and scripts."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from paceline.job.connection import encode

MAX_LINE_BYTES = 1 << 20

Note = dict[str, Any]


def send(writer: asyncio.StreamWriter, operation: str, **fields: object) -> None:
    if not writer.is_closing():
        writer.write(encode(operation, **fields))


async def notes(reader: asyncio.StreamReader) -> AsyncIterator[Note]:
    """Until the connection ends. A line that is too long, or is no JSON, comes as the operation `unreadable`."""
    with suppress(OSError):
        while not reader.at_eof():
            try:
                if (line := await reader.readline()).endswith(b"\n"):
                    yield json.loads(line)
            except ValueError:
                yield {"op": "unreadable"}


def give_up_after(writer: asyncio.StreamWriter, seconds: float) -> None:
    """Close the connection when what is sent goes unacknowledged for so long."""
    writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000))
