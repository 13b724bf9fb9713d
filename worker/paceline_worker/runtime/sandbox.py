"""Runs users' code under bubblewrap, with the system read-only and none of the service's files or processes."""

import os
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from paceline.errors import PacelineError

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
_SHARED_GPU_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/infiniband")
GPU_FACTS = Path("/proc/driver/nvidia/gpus")


def spawn(
    command: Sequence[str], environment: Mapping[str, str], sandbox: Sequence[str], **options: Any
) -> "subprocess.Popen[bytes]":
    """Start a command in a session of its own; under bubblewrap if `sandbox` has its arguments."""
    if not sandbox:
        return subprocess.Popen(command, env=environment, start_new_session=True, **options)
    # bwrap itself runs outside, so it must not get a user's LD_PRELOAD. And a command line would show the secrets.
    arguments = [*sandbox, *(word for pair in environment.items() for word in ("--setenv", *pair))]
    arguments += ["--chdir", str(options.pop("cwd", "/"))]
    with os.fdopen(os.memfd_create("arguments"), "w+b") as file:
        file.write(b"".join(os.fsencode(word) + b"\0" for word in arguments))
        file.seek(0)
        options["pass_fds"] = [*options.get("pass_fds", ()), file.fileno()]
        wrapped = ["bwrap", "--args", str(file.fileno()), "--", *command]
        return subprocess.Popen(wrapped, env={"PATH": os.environ["PATH"]}, start_new_session=True, **options)


class Sandbox:
    def __init__(self, settings: "Settings") -> None:
        self._settings = settings

    @cached_property
    def fault(self) -> str | None:
        """Why there can be no sandbox on this machine, with the remedy."""
        command = [sys.executable, "-I", "-c", "pass"]
        try:
            process = spawn(command, {}, self.arguments(), stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)
        except FileNotFoundError:
            return "bubblewrap is not installed; install the package `bubblewrap`"
        said = process.communicate()[1].decode(errors="replace").strip()
        remedy = "allow unprivileged user namespaces, which a container or AppArmor may forbid"
        return f"bubblewrap does not work ({said}); {remedy}" if process.returncode else None

    def arguments(
        self, readable: Iterable[Path] = (), writable: Iterable[Path] = (), gpus: Sequence[str] = ()
    ) -> list[str]:
        """Every path is the same inside as outside. `gpus` are UUIDs."""
        shown = _outermost(self._system_paths())
        words = [*_ISOLATION, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        words += _binds("--ro-bind-try", shown)
        for secret in _outermost(self._service_paths()):
            for path in shown:  # the service may lie within one of these, or be reached through one that is a link
                if secret.exists() and secret.is_relative_to(path.resolve()):
                    words += covering([path / secret.relative_to(path.resolve())])
        words += _binds("--dev-bind-try", map(Path, [*_SHARED_GPU_NODES, *map(gpu_node, gpus)] if gpus else []))
        return [*words, *_binds("--bind", sorted(writable)), *_binds("--ro-bind", sorted(readable))]

    def _system_paths(self) -> list[Path]:
        imports = sys.path if sys.flags.safe_path else sys.path[1:]  # the first is wherever the worker was started
        named = [each for name in _PATH_VARIABLES for each in os.environ.get(name, "").split(os.pathsep)]
        python = [sys.prefix, sys.base_prefix, *imports]
        paths = [*_SYSTEM, *(f"/etc/{name}" for name in _ETC), *python, *named, *self._settings.sandbox_paths]
        return [Path(each) for each in paths if each.startswith("/") and each != "/"]

    def _service_paths(self) -> list[Path]:
        settings = self._settings
        paths = [settings.home]
        if (store := urlsplit(settings.storage)).scheme == "file":
            paths.append(Path(unquote(store.path)))
        if database := re.match(r"sqlite[^:]*:///([^?]+)", settings.database):
            paths += [Path(f"{database[1]}{suffix}") for suffix in ("", "-wal", "-shm")]
        return [path.resolve() for path in paths]


def covering(paths: Iterable[Path]) -> list[str]:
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
