"""Builds a job's packages with uv, in an environment that lies over the worker's own."""

import hashlib
import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from functools import cache, partial
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.utils import canonicalize_name
from pydantic import BaseModel
from uv import find_uv_bin

from paceline.spec import WorkloadSpec
from paceline.states import Outcome
from paceline_worker.disk import remove_tree
from paceline_worker.limits.enclosure import Enclosure
from paceline_worker.runtime.forkserver import kill_tree
from paceline_worker.runtime.requirements import MAX_FILE_BYTES, Requirements, asks_for_another, logical_lines, parsed
from paceline_worker.runtime.runtime import Runtime
from paceline_worker.status import EndedEarlyError

INSTALL_SECONDS = 3600
_PASSED = ("UV_*", "*_PROXY", "*_proxy", "SSL_CERT_*", "CC", "CXX", "CUDA_*", "HOME", "LANG", "LD_LIBRARY_PATH", "PATH")
_FROM_PIP = {
    "PIP_CERT": "SSL_CERT_FILE",
    "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL",
    "PIP_INDEX_URL": "UV_DEFAULT_INDEX",
    "PIP_TRUSTED_HOST": "UV_INSECURE_HOST",
}
_BUILT_ON_TORCH = ("torchaudio", "torchvision")
_SITE = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


class Pins(BaseModel):
    request: str
    """The hash of what was asked for. Mended code may ask for something else."""
    packages: list[str]
    from_code: bool
    """Whether a package was built from the code folder, and so changes with it."""
    warning: str | None = None


class Installer:
    def __init__(self, enclosure: Enclosure, runtime: Runtime, owner_key: str, check: Callable[[], None]) -> None:
        """Each user has caches of their own, as building a package runs its code. `check` raises to give up."""
        self._enclosure, self._disk = enclosure, enclosure.disk
        self._runtime = runtime
        self._owner_key = owner_key
        self._check = check

    def environment(self, spec: WorkloadSpec, code: Path, pins: Pins | None, held: ExitStack) -> tuple[Path, Pins]:
        """The environment's folder, which stays in the cache while `held`. It has the versions of `pins`, if given."""
        wanted = Requirements(spec, code)
        request = _hash(spec.packages, [each.hex() for each in wanted.contents.values()])
        pins = pins if pins and pins.request == request else None
        if pins and (cached := self._cached(spec, pins, held)).exists():
            return cached, pins
        with self._disk.cached(f"uv-{self._owner_key}") as uv_cache, self._disk.scratch() as work:
            built = work / "environment"
            found = self._install(wanted, code, pins, work, uv_cache, built)
            warning = self._match_torch(partial(self._uv, code, work, uv_cache), code, built)
            pins = pins or Pins(request=request, warning=warning, **found)
            cached = self._cached(spec, pins, held)
            if not cached.exists():  # a sandboxed job could not keep the bytecode that it compiles
                compiling = "import compileall, sys; compileall.compile_dir(sys.argv[1], quiet=2, workers=0)"
                python = os.path.realpath(sys.executable)
                self._run([python, "-I", "-c", compiling, str(built / _SITE)], code, [Path(python)], [work])
                with suppress(OSError):  # another job has built the same meanwhile
                    built.rename(cached)
        return cached, pins

    def _cached(self, spec: WorkloadSpec, pins: Pins, held: ExitStack) -> Path:
        code = spec.uploads().get("code") if pins.from_code else None
        base = [sys.executable, {name: each.version for name, each in _workers_own().items()}]
        key = _hash(self._owner_key, pins.request, pins.packages, code, base)
        return held.enter_context(self._disk.cached(f"packages-{key[:32]}")) / "environment"

    def _install(
        self, wanted: Requirements, code: Path, pins: Pins | None, work: Path, uv_cache: Path, built: Path
    ) -> dict[str, object]:
        uv = partial(self._uv, code, work, uv_cache)
        uv("venv", "--relocatable", "--no-project", "--python", sys.executable, built)
        stand_ins = list(_stand_ins(built / _SITE))
        _link_to_the_workers(built)
        words = wanted.arguments(work / "code")
        fixed = [line for each in wanted.locked.items() for line in _locked(uv, *each)]
        asked = [*wanted.asked, *fixed]
        fixed += pins.packages if pins else []
        # An override takes the place of a URL that may have moved, and would drop a name's extras.
        lists = {"requirements": fixed, "overrides": [each for each in fixed if " @ " in each]}
        torch = _workers_own()["torch"].version
        # Pinned packages have a right to the torch that they were chosen for, which another worker may have had.
        if keeps_torch := not pins and not asks_for_another([*asked, *wanted.constraints], "torch", torch):
            lists["constraints"] = [f"torch=={torch}"]
        for option, lines in lists.items():
            (work / f"{option}.txt").write_text("\n".join(lines))
            words += [f"--{option}", work / f"{option}.txt"] if lines else []
        options = ["--python", built, "--no-editable", "--link-mode", "copy"]
        advice = (
            f"The worker has torch {torch}, which stays unless the job asks for another. Ask for versions that fit it, "
            "or add the torch that they need to `packages`, as torch==VERSION."
        )
        uv(
            "pip",
            "install",
            *options,
            *words,
            "--",
            *wanted.named,
            advice={f"torch=={torch}": advice} if keeps_torch else {},
        )
        if (built / _SITE).resolve() != work.resolve() / built.name / _SITE:
            raise EndedEarlyError(Outcome.FAILED, "packages: building them moved the environment", "environment")
        for folder in stand_ins:
            if (folder / "STAND_IN").exists():
                shutil.rmtree(folder)
        return _versions(distributions(path=[str(built / _SITE)]), asked)

    def _match_torch(self, uv: Callable[..., str], code: Path, built: Path) -> str | None:
        """A requirement gives torch's version and not its build, so only an import shows whether a package fits it.

        One that does not is replaced by the build of its version for that torch. Returns a warning if there is none.
        """
        torch = _workers_own()["torch"].version
        installed = {canonicalize_name(each.name): each.version for each in distributions(path=[str(built / _SITE)])}
        if not (build := torch.partition("+")[2]) or "torch" in installed:
            return None
        for name in (each for each in installed if each in _BUILT_ON_TORCH):
            importing = f"import sys; sys.path.insert(0, sys.argv[1]); import {name}"
            load = partial(self._run, [sys.executable, "-I", "-c", importing, str(built / _SITE)], code, [built], [])
            words = ["--python", built, "--link-mode", "copy", "--no-deps", "--torch-backend", build]
            words += [f"{name}=={installed[name].partition('+')[0]}+{build}"]
            if not (_works(load) or (_works(partial(uv, "pip", "install", *words)) and _works(load))):
                return (
                    f"{name} cannot be imported, and no build of it for the worker's torch {torch} could be fetched "
                    "from PyTorch's index. Give a mirror of that index as --extra-index-url in a requirements file."
                )
        return None

    def _uv(self, code: Path, work: Path, uv_cache: Path, *words: object, advice: Mapping[str, str] = {}) -> str:
        command = [os.path.realpath(find_uv_bin()), "--cache-dir", str(uv_cache), *map(str, words)]
        return self._run(command, code, [Path(command[0])], [work, uv_cache], advice)

    def _run(
        self,
        command: Sequence[str],
        code: Path,
        readable: list[Path],
        writable: list[Path],
        advice: Mapping[str, str] = {},
    ) -> str:
        """What it printed. If it fails, each piece of `advice` is given whose key is in its complaint."""
        variables = {_FROM_PIP[name]: value for name, value in os.environ.items() if name in _FROM_PIP}
        variables |= {name: value for name, value in os.environ.items() if any(fnmatchcase(name, p) for p in _PASSED)}
        temporary = self._enclosure.scratch / "tmp"
        runtime = self._enclosure.around(self._runtime.showing(readable, [code, *writable]), temporary)
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as printed:
            options = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": output}
            process = runtime.spawn(command, variables | {"NO_COLOR": "1"}, code, **options)
            try:
                with self._enclosure.watching(lambda: {process.pid: 0}, writable) as watchdog:
                    self._wait(process)
                    watchdog.has_failed = bool(process.returncode)
            finally:
                if process.poll() is None:
                    kill_tree(process.pid)
                    process.wait()
                remove_tree(temporary)
            if process.returncode:
                output.seek(max(0, output.seek(0, os.SEEK_END) - 1800))
                said = output.read().decode(errors="replace").strip()
                said = "\n".join([*(text for key, text in advice.items() if key in said), said])
                raise EndedEarlyError(Outcome.FAILED, f"Its packages cannot be installed:\n{said}", "environment")
            printed.seek(0)
            return printed.read(MAX_FILE_BYTES).decode(errors="replace")

    def _wait(self, process: "subprocess.Popen[bytes]") -> None:
        for _ in range(INSTALL_SECONDS * 20):
            self._check()
            with suppress(subprocess.TimeoutExpired):
                process.wait(1 / 20)
                return
        raise EndedEarlyError(Outcome.FAILED, f"Its packages took over {INSTALL_SECONDS} s to install.", "environment")


def _works(step: Callable[[], object]) -> bool:
    try:
        step()
    except EndedEarlyError as error:
        if error.status.error_kind != "environment":
            raise
        return False
    return True


def _locked(uv: Callable[..., str], folder: Path, with_project: bool) -> list[str]:
    """The requirements that a folder's uv.lock stands for."""
    words = ["export", "--project", folder, "--python", sys.executable, "--frozen", "--no-dev", "--no-hashes"]
    words += ["--format", "requirements.txt", *["--no-emit-project"] * (not with_project)]
    lines = logical_lines(uv(*words))
    if not asks_for_another(lines, "torch", _workers_own()["torch"].version):
        lines = logical_lines(uv(*words, "--prune", "torch"))  # or else its CUDA libraries would be fetched in vain
    return [re.sub(r"^(-e )?(?=\.)", lambda match: f"{match[0]}./{folder}/", line) for line in lines]


def _hash(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


@cache
def _workers_own() -> dict[str, Distribution]:
    return {canonicalize_name(each.name): each for each in reversed(list(distributions())) if each.name}


def _stand_ins(site_packages: Path) -> Iterator[Path]:
    """uv sees only this environment. With the metadata of the worker's packages in it, uv keeps those that will do."""
    for name, distribution in _workers_own().items():
        if metadata := distribution.read_text("METADATA"):
            (folder := site_packages / f"{name.replace('-', '_')}-{distribution.version}.dist-info").mkdir()
            files = {"METADATA": metadata, "STAND_IN": ""}
            files["RECORD"] = "".join(f"{folder.name}/{each},,\n" for each in (*files, "RECORD"))
            for file, text in files.items():
                (folder / file).write_text(text)
            yield folder


def _link_to_the_workers(built: Path) -> None:
    """The worker's packages come after the job's, and its commands, such as torchrun, run in the job's Python."""
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    (built / _SITE / "~worker.pth").write_text("".join(f"import site; site.addsitedir({each!r})\n" for each in folders))
    (commands := built / "worker-bin").mkdir()
    for command in Path(sys.executable).parent.iterdir():
        with suppress(OSError), command.open("rb") as file:
            if (start := file.read(500)).startswith(b"#!") and b"python" in start and "python" not in command.name:
                line = f'exec "$(dirname "$0")/../bin/python" {shlex.quote(str(command))} "$@"'
                (commands / command.name).write_text(f"#!/bin/sh\n{line}\n")
                (commands / command.name).chmod(0o755)


def _versions(installed: Iterable[Distribution], asked: Iterable[str]) -> dict[str, object]:
    """Pins for all that was installed, and for what was asked for and the worker already had."""
    pins: dict[str, str | None] = {}
    for name in (canonicalize_name(each.name) for each in parsed(asked)):
        with suppress(KeyError):
            pins[name] = f"{name}=={_workers_own()[name].version.partition('+')[0]}"  # any build of it will do
    for each in installed:
        name, origin = canonicalize_name(each.name), json.loads(each.read_text("direct_url.json") or "{}")
        url, git = origin.get("url", ""), origin.get("vcs_info")
        if git:
            folder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
            pins[name] = f"{name} @ {git['vcs']}+{url}@{git['commit_id']}{folder}"
        else:
            pins[name] = None if url.startswith("file:") else f"{name}=={each.version}"
    return {"packages": sorted(filter(None, pins.values())), "from_code": None in pins.values()}
