"""The programs that images need, whether they work on this machine, and the sandboxes in which they run."""

import os
import re
import shutil
import subprocess
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

from paceline.settings import Settings
from paceline_worker.disk import remove_tree
from paceline_worker.runtime.image import STARTUP, Image, Unpacked
from paceline_worker.runtime.policy import CodePolicy
from paceline_worker.runtime.runtime import Runtime
from paceline_worker.runtime.sandbox import Sandbox
from paceline_worker.runtime.view import Exposure

PROGRAMS = {"apptainer": ("apptainer", (1, 3)), "skopeo": ("skopeo", (1, 9)), "bwrap": ("bubblewrap", (0, 4))}
"""Each with its package and its oldest version."""
POLICY = Path("/etc/containers/policy.json")
REGISTRIES = "CONTAINERS_REGISTRIES_CONF"
PROBE_SECONDS = 60
# Not certs.d, which has the worker's own keys.
_SKOPEO_SETTINGS = (POLICY, *map(POLICY.with_name, ("registries.conf", "registries.conf.d", "registries.d")))
_AS_NOBODY = ("--uid", "65534", "--gid", "65534")
"""Apptainer needs a user that is in /etc/passwd and, without capabilities, is not root. Files keep their owner."""


class Toolbox:
    def __init__(self, settings: Settings, policy: CodePolicy) -> None:
        self._settings, self._policy = settings, policy
        self.is_writable = True
        """Known once `fault` is."""

    def program(self, name: str) -> Path:
        folders = [os.environ["PATH"], "/usr/sbin"]
        if name == "unsquashfs":  # which comes with Apptainer, as its own or as the system's
            folders[:0] = [f"{each}{below}" for each in self._installed for below in ("", "/apptainer/bin")]
        return Path(shutil.which(name, path=os.pathsep.join(folders)) or name).resolve()

    @cached_property
    def fault(self) -> str | None:
        """Why this worker can run no image, with the remedy."""
        if not self._settings.allow_user_code:
            return "it runs no own code; set PACELINE_ALLOW_USER_CODE to true or sandboxed"
        if missing := [package for name, (package, _) in PROGRAMS.items() if not shutil.which(name)]:
            return f"it lacks {' and '.join(missing)}; install {'them' if missing[1:] else 'it'}, as from conda-forge"
        for name, (package, oldest) in PROGRAMS.items():
            found = re.search(r"(\d+)\.(\d+)", _run(Runtime(), [str(self.program(name)), "--version"], {})[1])
            if not found or tuple(map(int, found.groups())) < oldest:
                return f"it needs {package} {oldest[0]}.{oldest[1]} or later; install that, as from conda-forge"
        return self._policy.fault or self._try_one()

    def _try_one(self) -> str | None:
        remedy = "allow unprivileged user namespaces, which a container or AppArmor may forbid"
        status, said = _run(self.offline(), [str(self.program("skopeo")), "--version"], {})
        if status:
            return f"bubblewrap, in which images are unpacked, does not work ({said}); {remedy}"
        # Over FUSE, which Apptainer falls back on, the files would vanish under a script that is still saving.
        self.is_writable = bool(re.search("^overlay / overlay ", self._mounts_in_an_image()[1], re.MULTILINE))
        status, said = (0, "") if self.is_writable else self._mounts_in_an_image()
        return f"Apptainer does not work ({said}); {remedy}" if status else None

    def _mounts_in_an_image(self) -> tuple[int, str]:
        """In an empty one that borrows the host's programs, on the disk that jobs will use."""
        home = next(filter(os.path.exists, [self._settings.home, *self._settings.home.parents]))
        folder = Path(mkdtemp(dir=home.resolve()))
        try:
            (folder / "root" / STARTUP).mkdir(parents=True)
            image = self.image(Unpacked(root=folder / "root"), folder / "own")
            view = Exposure(readable={*filter(os.path.exists, map(Path, ("/bin", "/usr", "/lib", "/lib64")))})
            words = image.enter(["/bin/cat", "/proc/self/mounts"], "", view, Path("/"), self._policy.is_sandboxed)
            return _run(self.fit(self._policy.runtime()).showing(writable=[folder]), words, image.host_variables)
        finally:
            remove_tree(folder)

    def image(self, unpacked: Unpacked, folder: Path) -> Image:
        for name in ("tmp", "upper", "work"):
            (folder / name).mkdir(parents=True)
        extra = [Path(each) for each in self._settings.sandbox_paths]
        program = self.program("apptainer")
        return Image(**dict(unpacked), apptainer=program, is_writable=self.is_writable, folder=folder, extra=extra)

    def online(self, neighbours: list[str]) -> Runtime:
        """It has the network that a job has, and shows no more of the machine."""
        settings = [*_SKOPEO_SETTINGS, *map(Path, filter(None, [os.environ.get(REGISTRIES)]))]
        return self.fit(self._policy.runtime(neighbours=neighbours), *settings)

    def offline(self) -> Runtime:
        """Also where jobs have no sandbox: Apptainer follows an image's links when it adds its own files to it."""
        sandbox = Sandbox.of(self._settings, has_rdma=False)
        return self.fit(Runtime(sandbox=sandbox.model_copy(update={"options": ["--unshare-net"]})))

    def fit(self, runtime: Runtime, *more: Path) -> Runtime:
        """With a sandbox in which these programs work, if it has one."""
        if not (sandbox := runtime.sandbox):
            return runtime
        lacking = [path for path in (*self._installed, *more) if not any(map(path.is_relative_to, sandbox.system))]
        changes = {"system": [*sandbox.system, *lacking], "options": [*sandbox.options, *_AS_NOBODY]}
        return runtime.model_copy(update={"sandbox": sandbox.model_copy(update=changes)})

    @cached_property
    def _installed(self) -> list[Path]:
        """The folders of the programs and of their libraries."""
        prefixes = {self.program(name).parent.parent for name in ("apptainer", "skopeo")}
        built = _run(Runtime(), [str(self.program("apptainer")), "buildcfg"], {})[1]
        own = re.findall("^(?:LIBEXECDIR|APPTAINER_CONFDIR|SESSIONDIR)=(/.+)$", built, re.MULTILINE)
        return [*(prefix / name for prefix in prefixes for name in ("bin", "lib")), *map(Path, own)]


def _run(runtime: Runtime, words: list[str], variables: dict[str, str]) -> tuple[int, str]:
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with runtime.spawn(words, {"PATH": os.environ["PATH"]} | variables, Path("/"), **pipes) as process:
        try:
            said = process.communicate(timeout=PROBE_SECONDS)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            process.kill()
            return 1, f"it did not answer within {PROBE_SECONDS} s"
    return process.returncode, plain(said) if process.returncode else said


def plain(said: str) -> str:
    """The last of what one of these programs complained of, without its colours and its log's fields."""
    said = re.sub(r'(?m)^time="[^"]*" level=\w+ msg="(.*)"\s*$', lambda found: found[1].replace('\\"', '"'), said)
    return " ".join(re.sub(r"\x1b\[[0-9;]*m|(FATAL|ERROR) *:", "", said).split())[-1000:]
