"""Runs users' code under bubblewrap, with the system read-only and none of the service's files or processes."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Self
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel

from paceline.errors import PacelineError
from paceline_worker.runtime.view import Exposure, Invocation, in_memory

if TYPE_CHECKING:  # a fork server imports this module, and has no use for the settings' library
    from paceline.settings import Settings

_ISOLATION = ("--unshare-user", "--unshare-pid", "--unshare-ipc", "--cap-drop", "ALL", "--die-with-parent")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys")
_ETC = (
    *("alternatives", "ca-certificates", "fonts", "gai.conf", "group", "hostname", "hosts", "ld.so.cache"),
    *("libibverbs.d", "localtime", "mime.types", "nccl.conf", "nsswitch.conf", "os-release", "passwd"),
    *("pki/ca-trust", "pki/tls/certs", "protocols", "resolv.conf", "services", "ssl/certs", "ssl/openssl.cnf", "uv"),
)
"""Not all of /etc, which is where a service's settings are kept."""
_PATH_VARIABLES = ("LD_LIBRARY_PATH", "CUDA_HOME", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE")
_SHARED_GPU_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
GPU_FACTS = Path("/proc/driver/nvidia/gpus")


class Sandbox(BaseModel):
    system: list[Path]
    """What all sandboxed code may read."""
    covered: list[Path]
    """The service's own files within that."""
    has_rdma: bool = False
    """No network namespace holds back what goes over InfiniBand."""
    options: list[str] = []
    """Further arguments for bubblewrap."""

    @classmethod
    def of(cls, settings: "Settings", has_rdma: bool) -> Self:
        shown = _outermost(_system_paths(settings))
        covered = [
            path / secret.relative_to(path.resolve())
            for secret in _outermost(_service_paths(settings))
            for path in shown  # the service may lie within one of these, or be reached through one that is a link
            if secret.exists() and secret.is_relative_to(path.resolve())
        ]
        return cls(system=shown, covered=covered, has_rdma=has_rdma)

    def wrap(self, call: Invocation, view: Exposure) -> Invocation:
        words = [*_ISOLATION, *self.options, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        if view.shared_memory and _takes_a_size():
            words += ["--size", str(view.shared_memory), "--tmpfs", "/dev/shm"]
        words += [word for inside, outside in view.moved.items() for word in ("--bind", str(outside), str(inside))]
        words += [*_binds("--ro-bind-try", self.system), *_covering(self.covered)]
        if view.gpus:
            nodes = [*_SHARED_GPU_NODES, *map(gpu_node, view.gpus), *["/dev/infiniband"] * self.has_rdma]
            words += _binds("--dev-bind-try", map(Path, nodes))
        words += [*_binds("--bind", sorted(view.writable)), *_binds("--ro-bind", sorted(view.readable))]
        words += [*_covering(view.hidden), "--chdir", str(call.cwd)]
        # bwrap itself runs outside, so it must not get a user's LD_PRELOAD.
        words += [word for pair in call.variables.items() for word in ("--setenv", *pair)]
        descriptor = in_memory(b"".join(os.fsencode(word) + b"\0" for word in words))
        wrapped = ["bwrap", "--args", str(descriptor), "--", *call.words]
        return Invocation(wrapped, {"PATH": os.environ["PATH"]}, Path("/"), [*call.descriptors, descriptor])


@cache
def _takes_a_size() -> bool:
    """bubblewrap does from 0.7. Before that, only the job's limit on memory bounds its /dev/shm."""
    return b"--size" in subprocess.run(["bwrap", "--help"], capture_output=True).stdout


def _system_paths(settings: "Settings") -> list[Path]:
    imports = sys.path if sys.flags.safe_path else sys.path[1:]  # the first is wherever the worker was started
    named = [each for name in _PATH_VARIABLES for each in os.environ.get(name, "").split(os.pathsep)]
    python = [sys.prefix, sys.base_prefix, *imports]
    paths = [*_SYSTEM, *(f"/etc/{name}" for name in _ETC), *python, *named, *settings.sandbox_paths]
    return [Path(each) for each in paths if each.startswith("/") and each != "/"]


def _service_paths(settings: "Settings") -> list[Path]:
    paths = [settings.home]
    if (store := urlsplit(settings.storage)).scheme == "file":
        paths.append(Path(unquote(store.path)))
    if database := re.match(r"sqlite[^:]*:///([^?]+)", settings.database):
        paths += [Path(f"{database[1]}{suffix}") for suffix in ("", "-wal", "-shm")]
    return [path.resolve() for path in paths]


def _covering(paths: Iterable[Path]) -> list[str]:
    """Arguments that put something empty over each of these files and folders."""
    covers = (["--tmpfs", str(path)] if path.is_dir() else ["--ro-bind", "/dev/null", str(path)] for path in paths)
    return [word for cover in covers for word in cover]


def gpu_node(uuid: str) -> str:
    """The device file of a GPU. Its number is the driver's, which need not be CUDA's."""
    for path in GPU_FACTS.glob("*/information"):
        if uuid in (facts := path.read_text()) and (minor := re.search(r"Device Minor:\s*(\d+)", facts)):
            return f"/dev/nvidia{minor[1]}"
    raise PacelineError(f"the sandbox cannot find the device file of the GPU {uuid} in {GPU_FACTS}")


def _outermost(paths: Iterable[Path]) -> list[Path]:
    distinct = set(paths)
    return sorted(path for path in distinct if distinct.isdisjoint(path.parents))


def _binds(option: str, paths: Iterable[Path]) -> list[str]:
    return [word for path in paths for word in (option, str(path), str(path))]
