"""The Python stacks of an attempt's processes. py-spy reads them from outside, so a process may be in any state."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from paceline.errors import storable
from paceline.plane.visits import ProcessStacks, StackFrame, ThreadStack, WorkerStacks
from paceline_worker.limits.tree import JobProcess, Tree
from paceline_worker.lines import Masker
from paceline_worker.visits import porter
from paceline_worker.workload import Workload
from paceline_worker.workloads.scripts import keeper

MAX_PROCESSES = 64
MAX_THREADS = 50
MAX_FRAMES = 100
"""Of a deeper stack, the innermost."""
MAX_CHARACTERS = 200
"""Of a name or a command line."""
MAX_BYTES = 3 << 20
DUMP_SECONDS = 15.0
TRIES = 5
"""A process is not paused, so a read fails if its stack changes at that moment."""
MAIN = "MainThread"
FORBIDDEN = (
    "the worker may not trace it. Give the worker CAP_SYS_PTRACE (in Docker, --cap-add SYS_PTRACE), "
    "or set the sysctl kernel.yama.ptrace_scope to 0"
)
_PYTHON = re.compile(rb"/(lib)?python\d[^/\n]*$", re.MULTILINE)


def stacks_of(workload: Workload) -> WorkerStacks:
    ranks, mask = workload.rank_pids(), Masker(workload.launch.user.secrets.values())
    (tree := Tree()).refresh(workload.roots())
    found = {each: shown for each in tree.users if (shown := _describe(each, ranks, mask))}
    servers = {each.parent for each, shown in found.items() if shown.pid in ranks}
    order = sorted((each for each in found if each.pid not in servers), key=lambda each: (each.born, each.pid))
    # Loader processes are born last, and so are the ones to be left out.
    chosen, deadline = order[:MAX_PROCESSES], time.monotonic() + DUMP_SECONDS
    with ThreadPoolExecutor(4) as threads:
        processes = list(threads.map(lambda each: _dump(each.pid, found[each], mask, deadline), chosen))
    while sum(len(each.model_dump_json().encode()) for each in processes) > MAX_BYTES:
        del processes[len(processes) * 3 // 4 :]
    if len(processes) < len(order):
        return WorkerStacks(processes=processes, error=f"only the oldest of its {len(order):,} processes are shown")
    return WorkerStacks(processes=processes, error=None if processes else "none of the job's processes runs Python")


def _describe(process: JobProcess, ranks: Mapping[int, int], mask: Masker) -> ProcessStacks | None:
    """None for one that is Paceline's own, runs no Python, or has ended."""
    folder = Path("/proc", str(process.pid))
    try:
        words = (folder / "cmdline").read_bytes().decode(errors="replace").rstrip("\0").split("\0")
        pid = int(re.findall(rb"^(?:NSpid|Pid):.*?(\d+)$", (folder / "status").read_bytes(), re.MULTILINE)[-1])
    except OSError:
        return None
    if words[1:4] == ["-I", "-S", keeper.__file__] or words[1:] == porter.COMMAND[1:]:
        return None
    rank = ranks.get(pid)
    try:
        if not _PYTHON.search((folder / "maps").read_bytes()):
            return None
        given = re.search(rb"(?:^|\0)RANK=(\d{1,9})\0", (folder / "environ").read_bytes())
        rank = int(given[1]) if given and not ranks else rank
    except PermissionError:  # it has closed itself, as pasta does
        if "python" not in Path(words[0]).name:
            return None
    except OSError:
        return None
    return ProcessStacks(pid=pid, rank=rank, command=_shown(" ".join(words), mask))


def _dump(pid: int, process: ProcessStacks, mask: Masker, deadline: float) -> ProcessStacks:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    if not (program := shutil.which("py-spy", path=path)):
        return process.model_copy(update={"error": "py-spy is not installed on the worker"})
    command, error = [program, "dump", "--json", "--nonblocking", "--pid", str(pid)], "py-spy took too long"
    with suppress(subprocess.TimeoutExpired):
        for _ in range(TRIES):
            done = subprocess.run(command, capture_output=True, env={}, timeout=max(0.0, deadline - time.monotonic()))
            with suppress(ValueError):
                return process.model_copy(update={"threads": _threads(done.stdout, mask)})
            said = (done.stderr + done.stdout).decode(errors="replace").strip()
            if re.search("permission denied|not permitted", said, re.IGNORECASE):
                return process.model_copy(update={"error": FORBIDDEN})
            error = f"py-spy could not read it ({_shown(said, mask)})"
    return process.model_copy(update={"error": error})


def _threads(dump: bytes, mask: Masker) -> list[ThreadStack]:
    """Threads have no names until `threading` is imported."""
    threads = sorted(json.loads(dump), key=lambda each: each["thread_name"] != MAIN)
    return [
        ThreadStack(
            name=_shown(thread["thread_name"] or (str(thread["thread_id"]) if threads[1:] else MAIN), mask),
            frames=[
                StackFrame(
                    function=_shown(each["name"], mask),
                    file=_shown(each["short_filename"] or each["filename"], mask),
                    line=each["line"],
                )
                for each in thread["frames"][:MAX_FRAMES]
            ],
        )
        for thread in threads[:MAX_THREADS]
    ]


def _shown(text: str, mask: Masker) -> str:
    text = storable(" ".join(mask(text).split()))
    return text if len(text) <= MAX_CHARACTERS else f"{text[: MAX_CHARACTERS - 1]}…"
