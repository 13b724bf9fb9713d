"""The worker's side of a script job."""

from collections.abc import Sequence
from pathlib import Path

from paceline_worker.processes import ForkedRanks


class Script(ForkedRanks):
    function = "paceline_worker.workloads.scripts.agent:run"
    imports_own_code = False

    @property
    def ranks(self) -> Sequence[int]:
        """One agent speaks for all of this worker's devices."""
        return [min(self.launch.devices)]

    def roots(self) -> dict[int, int]:
        """The agent and its child outlive the command, to store what it has saved."""
        return dict.fromkeys(super().roots(), 2)

    def caches(self) -> set[Path]:
        """With the agent's copies of the output."""
        return super().caches() | {self.launch.scratch / "copies", self.launch.checkpoints}

    @property
    def listens(self) -> bool:
        return True
