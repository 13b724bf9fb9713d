"""A network of a job's own. pasta carries its connections out, and routes keep it from what it must not reach."""

import json
import os
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

import psutil
from pydantic import BaseModel

from paceline_worker.runtime import netns
from paceline_worker.runtime.view import Invocation, in_memory

# RFC 7335 keeps these for use within one host, so they hide no real address.
GATEWAY, ADDRESS, FORWARDER, PREFIX = "192.0.0.1", "192.0.0.2", "192.0.0.3", "29"
NEVER = ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "100.100.100.200", "168.63.129.16", "192.0.0.192")
"""The host itself, and where clouds give a machine its credentials. Some have that outside the link-local range."""
PROGRAMS = {"pasta": "passt", "ip": "iproute2"}
"""Each with its package."""


def find_program(name: str) -> str | None:
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


class Network(BaseModel):
    closed: list[IPv4Network] = []
    """Besides `NEVER` and this machine's addresses."""
    services: list[tuple[str, int]] = []
    """The hosts and TCP ports that are open all the same."""

    def opening(self, host: str, port: int) -> "Network":
        return self.model_copy(update={"services": [*self.services, (host, port)]})

    def wrap(self, call: Invocation) -> Invocation:
        interfaces = psutil.net_if_addrs().values()
        own = [each.address for some in interfaces for each in some if each.family == socket.AF_INET]
        closed = {*self.closed, *map(IPv4Network, [*NEVER, *own])}
        services = set(self._addresses())
        on_loopback = {(address, port) for address, port in services if address.is_loopback}
        resolver = _resolver(closed)
        plan = {
            "pasta": _pasta({port for _, port in on_loopback}) + (["--dns-forward", FORWARDER] if resolver else []),
            "ip": find_program("ip"),
            "routes": _routes(closed, services - on_loopback),
            "resolver": resolver,
        }
        descriptor = in_memory(json.dumps(plan).encode())
        words = [sys.executable, "-I", "-S", netns.__file__, str(descriptor), *call.words]
        return replace(call, words=words, descriptors=[*call.descriptors, descriptor])

    def _addresses(self) -> Iterator[tuple[IPv4Address, int]]:
        for host, port in self.services:
            with suppress(OSError):  # then the job cannot resolve it either, and says so
                yield from ((IPv4Address(each), port) for each in socket.gethostbyname_ex(host)[2])


def _pasta(loopback_ports: set[int]) -> list[str]:
    """With an interface and addresses given, it needs no default route on the host."""
    words = [str(find_program("pasta")), "--foreground", "--quiet", "--ipv4-only", "--no-map-gw", "--no-dhcp"]
    words += ["--interface", "lo", "--mac-addr", "02:00:00:00:00:01", "--ns-ifname", "eth0"]
    words += ["--address", ADDRESS, "--netmask", PREFIX, "--gateway", GATEWAY]
    words += ["--tcp-ports", "none", "--udp-ports", "none", "--udp-ns", "none"]
    words += ["--tcp-ns", ",".join(map(str, loopback_ports)) or "none"]
    return words + (["--runas", "0:0"] if os.getuid() == 0 else [])  # else root's pasta would become `nobody`


def _routes(closed: set[IPv4Network], services: set[tuple[IPv4Address, int]]) -> list[str]:
    """A closed address becomes the job's own. A socket that is bound to eth0 would get past a `prohibit` route."""
    lines = ["link set lo up", "link set eth0 mtu 65520 up", f"address add {ADDRESS}/{PREFIX} dev eth0"]
    lines += [f"route add default via {GATEWAY}"]
    lines += [f"route add local {each} dev eth0 table local metric 1" for each in closed]
    if services:
        lines += ["rule add priority 2 lookup local", "rule delete priority 0"]
        lines += [f"rule add priority 1 to {address} ipproto 6 dport {port} lookup main" for address, port in services]
    return lines


def _resolver(closed: set[IPv4Network]) -> str | None:
    """The host's resolv.conf, with pasta in place of a first server that is closed, as systemd's and Docker's are."""
    with suppress(OSError):
        lines = Path(netns.RESOLVER).read_text().splitlines()
        for index, words in enumerate(map(str.split, lines)):
            if words[:1] == ["nameserver"]:
                with suppress(ValueError, IndexError):
                    if not any(IPv4Address(words[1]) in each for each in closed):
                        return None
                    return "\n".join([*lines[:index], f"nameserver {FORWARDER}", *lines[index + 1 :], ""])
    return None
