"""How a worker that has only an address and a token joins its service."""

import ctypes
import ipaddress
import logging
import os
import socket
import sys
from contextlib import suppress
from typing import cast

import httpx

from paceline.plane.interface import ControlPlane
from paceline.plane.remote import RemotePlane, greet
from paceline.settings import Settings

log = logging.getLogger(__name__)

TOKEN = "PACELINE_WORKER_TOKEN"
_PR_SET_DUMPABLE = 4


def hide_token() -> None:
    """Keep the token from the jobs, which outside a sandbox run as the same user as this process."""
    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_void_p
    for name in [name for name in os.environ if name.upper() == TOKEN]:
        # /proc/PID/environ shows the bytes that the process was started with, whatever it unsets.
        if address := libc.getenv(name.encode()):
            ctypes.memset(address, ord("*"), len(os.fsencode(os.environ[name])))
        del os.environ[name]
    if sys.platform == "linux":  # then only root may read this process's memory
        libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)


def join(own: Settings) -> tuple[ControlPlane, Settings]:
    """The plane, and the service's settings for workers, with this machine's own laid over them."""
    api, welcome = greet(own)
    settings = own.following(welcome.settings)
    code = {True: "runs users' code with no sandbox", "sandboxed": "runs users' code in a sandbox"}
    decider = "this machine" if "allow_user_code" in own.model_fields_set else "the service"
    log.info(
        'Joining %s with the token "%s". It %s, as PACELINE_ALLOW_USER_CODE on %s says.',
        *(api.url, welcome.token, code.get(settings.allow_user_code, "runs no code of users'"), decider),
    )
    return cast(ControlPlane, RemotePlane(api)), settings


def own_address(url: str) -> str | None:
    """Debian gives a machine's name a loopback address. Other workers then reach it where the service does."""
    with suppress(OSError):
        if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((httpx.URL(url if "://" in url else f"http://{url}").host, 9))  # this sends nothing
        return str(probe.getsockname()[0])
    return None
