"""The checks of this machine's shared memory, disk, compilers and sandbox."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from functools import partial
from pathlib import Path

from paceline.errors import PacelineError
from paceline.settings import Settings
from paceline_worker.doctor.checks import Check, CheckError
from paceline_worker.images.toolbox import Toolbox
from paceline_worker.limits.cgroups import CONTROLLERS, Cgroups
from paceline_worker.runtime.policy import CodePolicy

SHARED_MEMORY = Path("/dev/shm")
MIN_FREE_BYTES = 10**9


def checks(home: Path, gpus: int) -> list[Check]:
    shared = "NCCL needs it between the GPUs of one host. Enlarge it; in Docker, pass --shm-size=2g."
    disk = "Checkpoints and datasets pass through it. Free some space, or set PACELINE_HOME to a folder with more."
    return [
        Check("/dev/shm", partial(check_space, SHARED_MEMORY), shared, required=gpus > 1),
        # A home that is not there yet will be made in the nearest folder that is.
        Check("disk", partial(check_space, next(filter(os.path.exists, [home, *home.parents]))), disk),
        # TorchInductor builds its CPU kernels with the first, and Triton its launchers with the second.
        _compiler("CXX", "g++", "c++"),
        *([_compiler("CC", "gcc", "c")] if gpus else []),
    ]


def sandbox_checks(settings: Settings) -> list[Check]:
    def check() -> str:
        if fault := CodePolicy(settings).fault:
            raise CheckError(f"No user code can run, as {fault}.")
        network = "the host's network" if settings.sandbox_network == "host" else "a network of its own"
        return f"bubblewrap starts a sandbox with {network}."

    return [Check("sandbox", check, "Check bubblewrap and pasta.")] if settings.allow_user_code == "sandboxed" else []


def image_checks(settings: Settings) -> list[Check]:
    def check() -> str:
        if fault := (tools := Toolbox(settings, CodePolicy(settings))).fault:
            raise CheckError(f"This worker gets no job with an `image`, as {fault}.")
        read_only = " Its files are read-only to a job, as the kernel allows no overlay in PACELINE_HOME."
        return f"Apptainer runs an image.{'' if tools.is_writable else read_only}"

    return [Check("images", check, "Check Apptainer.", required=False)] if settings.allow_user_code else []


def limits_check(settings: Settings) -> Check:
    """The cgroups are found here, as a check's own process would share its cgroup with this one."""
    parents = Cgroups.find().parents if settings.cgroups else {}

    def check() -> str:
        watched = [name for name in (*CONTROLLERS, "disk") if name not in parents]
        ways = {"Cgroups hold": list(parents), "A watchdog holds": watched}
        lines = [f"{way} jobs to their {', '.join(names)}." for way, names in ways.items() if names]
        return " ".join(lines + ["A job is held only to the amounts that it names."] * (not settings.default_limits))

    return Check("limits", check, "")


def check_space(folder: Path) -> str:
    if (free := shutil.disk_usage(folder).free) < MIN_FREE_BYTES:
        raise PacelineError(f"{folder} has only {free // 10**6} MB free")
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))
            os.fsync(file.fileno())
    except OSError as error:
        raise PacelineError(f"A file cannot be written in {folder}: {error.strerror}") from None
    return f"{folder} has {free / 10**9:,.1f} GB free."


def _compiler(variable: str, default: str, language: str) -> Check:
    """A compiler is optional, unless the variable names one."""
    remedy = f"Only jobs with `compile` need it. Install {default} and Python's headers, or set {variable}."
    run = partial(_compile, os.environ.get(variable, default), language)
    return Check(f"{language.upper()} compiler", run, remedy, required=variable in os.environ)


def _compile(compiler: str, language: str) -> str:
    if not shutil.which(compiler):
        raise PacelineError(f"{compiler} was not found")
    with tempfile.TemporaryDirectory() as folder:
        command = [compiler, "-x", language, "-", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
        source = "#include <Python.h>\nint answer(void) { return 42; }\n"
        done = subprocess.run([*command, "-o", f"{folder}/test.so"], input=source, capture_output=True, text=True)
    if done.returncode:
        raise PacelineError(f"{compiler} cannot build a Python extension: {done.stderr}")
    return f"{compiler} builds a Python extension."
