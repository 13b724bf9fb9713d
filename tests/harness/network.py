"""A machine and the world outside it, as two network namespaces with mock servers. Neither reaches anything real."""

import ctypes
import os
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.harness.compose import program

CLONE_NEWNET = 0x40000000
OWN, SECOND, OUTSIDE, NEIGHBOUR, LINK_LOCAL = "10.78.0.1", "10.79.0.1", "10.78.0.2", "10.78.0.3", "169.254.77.7"
PORT = 7000
"""Each of the addresses above has a mock there, as has the machine's loopback."""
STUB = "127.0.0.53"
"""The machine's own name server. There is another at `OUTSIDE`."""
_CURRENT = Path("/proc/thread-self/ns/net")
_libc = ctypes.CDLL(None)

PROBE = f"""
import socket

def reaches(address, port={PORT}, device=None, seconds=20):
    with socket.socket(socket.AF_UNIX if address.startswith("@") else socket.AF_INET) as connection:
        connection.settimeout(seconds)
        if device:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
        try:
            connection.connect("\\0" + address[1:] if address.startswith("@") else (address, port))
            return connection.recv(4) == b"mock"
        except (ConnectionError, TimeoutError):
            return False
"""
"""Source for the code under test. An address that begins with @ is an abstract socket's."""


@contextmanager
def _inside(namespace=None):
    """This thread, and so what it starts, is in that network namespace, or in a new one."""
    with _CURRENT.open() as before:
        if _libc.setns(namespace, CLONE_NEWNET) if namespace else _libc.unshare(CLONE_NEWNET):
            pytest.skip("this user cannot make a network namespace")
        try:
            yield
        finally:
            assert not _libc.setns(before.fileno(), CLONE_NEWNET)


def _ip(*lines):
    subprocess.run([program("ip"), "-batch", "-"], input="\n".join(lines), text=True, check=True)


def asking(server, folder):
    """The start of a command that is to have this name server."""
    (resolver := folder / "resolv.conf").write_text(f"search test\nnameserver {server}\n")
    return ["unshare", "--mount", "sh", "-c", f'mount --bind {resolver} /etc/resolv.conf && exec "$@"', "sh"]


def _repeat(step):
    def loop():
        with suppress(OSError):
            while True:
                step()

    threading.Thread(target=loop, daemon=True).start()


class Site:
    def __init__(self):
        self._held = ExitStack()
        self.dialled = set()
        """The addresses at which a mock has taken a connection."""

    def __enter__(self):
        program("pasta")
        with _inside():
            self._machine = self._held.enter_context(_CURRENT.open()).fileno()
        with _inside():
            _ip(f"link add cable type veth peer name cable netns /proc/{os.getpid()}/fd/{self._machine}")
            _ip(*(f"address add {each}/24 dev cable" for each in (OUTSIDE, NEIGHBOUR, LINK_LOCAL)), "link set cable up")
            self._serve(socket.create_server(("0.0.0.0", PORT)))
            self._resolve(OUTSIDE)
        with self.machine():
            _ip("link set lo up", "link set cable up", f"address add {OWN}/24 dev cable")
            _ip(f"address add {SECOND}/32 dev lo", f"route add default via {OUTSIDE}")
            for port in (PORT, PORT + 1):
                self._serve(socket.create_server(("0.0.0.0", port)))
            self._serve(socket.create_server("\0mock", family=socket.AF_UNIX))
            self._resolve(STUB)
        return self

    def __exit__(self, *_):
        self._held.close()

    def machine(self):
        return _inside(self._machine)

    def _serve(self, listener):
        def answer():
            with listener.accept()[0] as connection, suppress(ConnectionError):
                self.dialled.add(connection.getsockname()[0])
                connection.sendall(b"mock")

        self._held.enter_context(listener)
        self._held.callback(listener.shutdown, socket.SHUT_RDWR)
        _repeat(answer)

    def _resolve(self, address):
        """A name server, to which every name means `OUTSIDE`."""
        (server := self._held.enter_context(socket.socket(type=socket.SOCK_DGRAM))).bind((address, 53))

        def answer():
            query, sender = server.recvfrom(512)
            question = query[12 : query.index(b"\0", 12) + 5]
            record = bytes.fromhex("c00c 0001 0001 00000001 0004") + socket.inet_aton(OUTSIDE)
            server.sendto(query[:2] + bytes.fromhex("8180 0001 0001 0000 0000") + question + record, sender)

        _repeat(answer)
