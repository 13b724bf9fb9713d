"""A client that stops in the middle of an upload."""

import socket
from contextlib import suppress

_HEAD = (
    b'--b\r\nContent-Disposition: form-data; name="name"\r\n\r\nslow\r\n'
    b'--b\r\nContent-Disposition: form-data; name="file"; filename="slow.py"\r\n\r\n'
)
_TAIL = b"\r\n--b--\r\n"


def stalled_upload(http, declared, sent):
    """A connection to the API of `http`, with its token, that has sent only part of a form of `declared` bytes."""
    connection = socket.create_connection((http.base_url.host, http.base_url.port), timeout=100)
    lines = [
        "POST /v1/datasets HTTP/1.1",
        "Host: paceline",
        f"Authorization: {http.headers['Authorization']}",
        "Content-Type: multipart/form-data; boundary=b",
        f"Content-Length: {declared}",
    ]
    body = _HEAD.ljust(declared - len(_TAIL), b"x") + _TAIL
    with suppress(ConnectionError):  # it has been refused
        connection.sendall("\r\n".join([*lines, "", ""]).encode() + body[:sent])
    return connection


def status_of(connection):
    return int(connection.recv(100).split()[1])
