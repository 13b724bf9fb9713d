"""What the attempts on one worker share."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from paceline.plane.interface import ControlPlane, WorkerInfo
from paceline.settings import Settings
from paceline_worker.disk import Disk
from paceline_worker.health import DeviceHealth
from paceline_worker.images.toolbox import Toolbox
from paceline_worker.limits.cgroups import Cgroups
from paceline_worker.runtime.forkserver import ForkServer
from paceline_worker.runtime.policy import CodePolicy
from paceline_worker.system.meter import WorkerMeter


@dataclass(frozen=True)
class WorkerContext:
    plane: ControlPlane
    settings: Settings
    info: WorkerInfo
    server: ForkServer
    disk: Disk
    health: DeviceHealth
    policy: CodePolicy
    tools: Toolbox
    cgroups: Cgroups
    meter: WorkerMeter
    advertise: str | None
    devices: Sequence[threading.Lock]
    """Held while ranks live. After a freeze, the database may give away a device whose old rank still does."""
    leaving: threading.Event
    """Set once the worker is told to shut down."""
