"""The worker's side of a script job."""

import socket
from collections.abc import Sequence
from pathlib import Path

from paceline.spec import ScriptSpec
from paceline_worker.processes import ForkedRanks
from paceline_worker.runtime.forkserver import ForkServer
from paceline_worker.visits import porter
from paceline_worker.workload import Launch
from paceline_worker.workloads.scripts.outputs.places import Places


class Script(ForkedRanks):
    function = "paceline_worker.workloads.scripts.agent:run"
    imports_own_code = False

    def __init__(self, launch: Launch, server: ForkServer) -> None:
        super().__init__(launch, server)
        self._door, self._keepers_door = socket.socketpair(type=socket.SOCK_SEQPACKET)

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

    @property
    def folder(self) -> Path:
        return Places(ScriptSpec.model_validate(self.launch.spec), self.launch).work

    def rank_pids(self) -> dict[int, int]:
        return {}

    def sockets(self, rank: int, listener: socket.socket | None) -> dict[str, socket.socket]:
        return super().sockets(rank, listener) | {"door": self._keepers_door}

    def start_porter(self, stdin: int) -> None:
        porter.knock(self._door, stdin)

    def close(self) -> None:
        with self._door, self._keepers_door:
            super().close()
