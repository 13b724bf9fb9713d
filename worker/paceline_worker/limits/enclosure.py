"""An attempt's limits on one worker, as its supervisor and the builder of its packages use them."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from paceline_worker.disk import Disk
from paceline_worker.limits.allowance import JobAllowance
from paceline_worker.limits.cgroups import JobCgroup
from paceline_worker.limits.watchdog import Roots, Watchdog
from paceline_worker.runtime.runtime import Runtime
from paceline_worker.status import EndedEarlyError


@dataclass(frozen=True)
class Enclosure:
    """An attempt's limits on one worker."""

    allowance: JobAllowance
    cgroup: JobCgroup
    disk: Disk
    scratch: Path

    def around(self, runtime: Runtime, temporary: Path) -> Runtime:
        """The runtime within the cgroups. If it has its own view of files, that new folder becomes its /tmp."""
        runtime = runtime.model_copy(update={"cgroups": set(self.cgroup.folders.values())})
        if not runtime.is_confined:
            return runtime
        temporary.mkdir(exist_ok=True)
        runtime = runtime.showing(writable=[temporary])  # as a mount, it cannot be swapped for a link
        runtime.view.moved = runtime.view.moved | {Path("/tmp"): temporary}
        runtime.view.shared_memory = int(self.allowance.memory) if math.isfinite(self.allowance.memory) else None
        return runtime

    @contextmanager
    def watching(self, roots: Roots, folders: Collection[Path], caches: Collection[Path] = ()) -> Iterator[Watchdog]:
        """Raises EndedEarlyError at the end if a limit was passed, in the place of whatever that has caused.

        `roots` is as for `Tree.refresh`. What the job writes in its scratch and in `folders` counts as its disk.
        What it writes in `caches` counts only when the disk is full.
        """
        watchdog = Watchdog(self.allowance, self.cgroup, self.disk, self.scratch, roots, folders, caches)
        try:
            with watchdog.running():
                yield watchdog
        except Exception:
            if not watchdog.breach:
                raise
        if breach := watchdog.breach:
            raise EndedEarlyError(breach.outcome, breach.message, breach.error_kind)
