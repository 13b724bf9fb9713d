"""What the API shows of a pool."""

from datetime import datetime
from typing import Literal, Self

from pydantic import Field

from paceline_api.views import View
from paceline_control.store.pools import PoolStatus


class PilotView(View):
    id: str
    state: Literal["pending", "starting", "joined", "leaving"]
    detail: str = Field(description="Why it is pending, in the backend's words.")
    worker: str | None
    since: datetime = Field(description="When the backend last gave it another state.")


class PoolView(View):
    name: str
    backend: str
    token: str = Field(description="The name of its worker token.")
    state: Literal["ready", "failing", "silent"] = Field(description="One that is silent has stopped reporting.")
    max_workers: int
    devices: int = Field(description="This and the next four describe each of its workers, as far as that is known.")
    labels: dict[str, str]
    cpus: int | None
    memory: int | None
    gpu_memory: int | None
    workers: int = Field(description="Those that take jobs.")
    pending: int = Field(description="The pilots whose workers have yet to join.")
    wanted: int = Field(description="How many workers the queue needs beyond `workers`.")
    pilots: list[PilotView]
    fault: str | None = Field(description="Why it gets no workers, with a dead pilot's last lines.")
    seen_at: datetime

    @classmethod
    def reporting(cls, status: PoolStatus) -> Self:
        pool, known = status.pool, status.info.model_dump()
        if sample := pool.sample:
            known |= {name: sample[name] for name in ("devices", "labels", "cpus", "memory")}
            known["gpu_memory"] = min(sample["gpu_memory"], default=None)
        return cls.of(
            known
            | {name: getattr(pool, name) for name in ("token", "wanted", "fault", "seen_at")}
            | {
                "state": "silent" if status.silent else "failing" if pool.fault else "ready",
                "workers": sum(pilot.state == "joined" for pilot in status.pilots),
                "pending": len(status.coming),
                "pilots": list(map(PilotView.of, status.pilots)),
            }
        )
