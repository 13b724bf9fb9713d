"""Runs a command in an unpacked image, with Apptainer.

The image adds no namespace but that of its mounts, and starts within whatever holds the job. So the sandbox, the job's
network and its limits apply as they do without it, and the keeper outside still sees and stops each process.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from paceline_worker.runtime.view import TMPDIR, Exposure

DRIVER = "/.singularity.d/libs"
"""Where `--nv` puts the host's libcuda."""
STARTUP = ".singularity.d/env"
"""Apptainer reads the scripts there in order, with a shell of its own."""
VARIABLES = f"{STARTUP}/96-paceline.sh"
"""The job's, which is there only for a process that runs in the image."""
# What --compat does, except that /dev, /dev/shm and the processes stay the job's.
_OPTIONS = ("--userns", "--no-privs", "--cleanenv", "--no-eval", "--no-umask")
_ALWAYS = ("CUDA_VISIBLE_DEVICES", "HOME", "TMPDIR")
"""The worker's word on these stands, whatever the image says."""
_OF_A_HOST = re.compile(r"\w*PATH|LANG|LC_\w+")
_VARIABLE = re.compile(r"(?!(E?UID|GID)$)[A-Za-z_]\w*", re.ASCII)
"""Those that that shell can set."""


class Unpacked(BaseModel):
    root: Path
    variables: dict[str, str] = {}
    """Its `ENV`. A .sif sets its own, by a script."""
    shell: str | None = None


class Image(Unpacked):
    apptainer: Path
    is_writable: bool
    """Whether the kernel lets a folder of the job's take what it writes to the image."""
    folder: Path
    """The attempt's own, for that and for the variables."""
    extra: list[Path] = []
    """The operator's PACELINE_SANDBOX_PATHS."""

    def enter(self, words: Sequence[str], startup: str, view: Exposure, cwd: Path, is_sandboxed: bool) -> list[str]:
        """The command that runs `words` in it, after the script `startup`. The variables are in no command line."""
        (script := self.folder / "variables.sh").write_text(startup, "utf-8", "replace")
        # Of the folders that the machine's Apptainer shows in every container, a sandbox has none.
        unmounted = "cwd,home,hostfs,tmp" + ",bind-paths" * is_sandboxed
        options = [*_OPTIONS, "--no-mount", unmounted, "--cwd", str(cwd), *["--nv"] * bool(view.gpus)]
        options += ["--overlay", str(self.folder)] * self.is_writable
        extra = [path for path in self.extra if path.exists() and not os.path.lexists(f"{self.root}{path}")]
        options += _mount(self.folder / "tmp", "/tmp") + _mount(script, f"/{VARIABLES}", "ro")
        options += _mount(view.moved[TMPDIR], TMPDIR) if TMPDIR in view.moved else []
        for path in sorted({*view.writable, *view.readable, *extra, *[Path("/etc/hosts")] * is_sandboxed}):
            options += _mount(path, path, *[] if path in view.writable else ["ro"])
        return [str(self.apptainer), "--silent", "exec", *options, str(self.root), *words]

    def inherited(self, variables: Mapping[str, str], has_gpus: bool) -> dict[str, str]:
        """The worker's variables, without those that name its files or its locales."""
        kept = {
            name: value
            for name, value in variables.items()
            if not _OF_A_HOST.fullmatch(name)
            and (not value.startswith("/") or any(map(Path(value).is_relative_to, self.extra)))
        }
        # torch asks for the user's name, which /etc/passwd may lack. Triton would ask the image's ldconfig for libcuda.
        return {"USER": "paceline"} | ({"TRITON_LIBCUDA_PATH": DRIVER} if has_gpus else {}) | kept

    def startup(self, defaults: Mapping[str, str], given: Mapping[str, str], first: Mapping[str, str]) -> str:
        """The image's variables beat `defaults`, and `given` beats both. `first` goes at the front of search paths."""
        given = {name: defaults[name] for name in _ALWAYS if name in defaults} | dict(given)
        lines = [f"export {name}={value}" for name, value in _quoted(self.variables)]
        lines += [f'[ -n "${{{name}+set}}" ] || export {name}={value}' for name, value in _quoted(defaults)]
        lines += [f"export {name}={value}" for name, value in _quoted(given)]
        lines += [f'export {name}={value}"${{{name}:+:${name}}}"' for name, value in _quoted(first)]
        return "\n".join([*lines, ""])

    @property
    def host_variables(self) -> dict[str, str]:
        """For Apptainer itself, which is to read no settings of the worker's account."""
        path = os.pathsep.join([str(self.apptainer.parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
        variables = {"PATH": path, "HOME": str(self.folder), "APPTAINER_CONFIGDIR": str(self.folder / "settings")}
        return variables | ({} if self.is_writable else {"APPTAINER_UNDERLAY": "1"})  # as a flag, it prints a warning


def _mount(source: Path, target: Path | str, *options: str) -> list[str]:
    """As a row of CSV, as `--bind` could take no path with a comma or a colon."""
    fields = ("type=bind", f"source={source}", f"destination={target}", *options)
    return ["--mount", ",".join('"' + each.replace('"', '""') + '"' for each in fields)]


def _quoted(variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for name, value in variables.items():
        if _VARIABLE.fullmatch(name):  # that shell would drop a bare carriage return
            yield name, shlex.quote(value).replace("\r", "'$'\\r''")
