"""What a pool's process and the service tell each other, every few seconds."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from paceline.errors import storable
from paceline.spec.fields import Name
from paceline.spec.resources import Labels

MAX_PILOTS = 10_000
MAX_FAULT_CHARACTERS = 2000
SILENT_SECONDS = 30.0
"""A pool that has not reported for so long is not counted on."""

Amount = Annotated[int, Field(ge=1, le=2**62)]
Fault = Annotated[str, AfterValidator(lambda text: storable(text)[:MAX_FAULT_CHARACTERS])]
"""A dead pilot's last lines may hold anything."""


class PoolInfo(BaseModel):
    """A pool, and each of the workers that it starts. What it leaves out is learnt from the first of them."""

    id: Name
    """New at each start of its process, which replaces an earlier one of the same name."""
    name: Name
    backend: Name
    max_workers: int = Field(ge=0, le=MAX_PILOTS)
    devices: int = Field(ge=1, le=1024)
    labels: Labels = {}
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    cpus: Amount | None = None
    memory: Amount | None = None
    gpu_memory: Amount | None = None
    recipe: str = Field("", max_length=200)
    """A hash of whatever else decides what its workers get. When it changes, what was learnt is forgotten."""


class Pilot(BaseModel):
    """A request for one worker, which is started with `--pool` and `--pilot ID`."""

    id: Name
    state: Literal["pending", "running", "stopping"]
    detail: str = Field("", max_length=200)
    """Why it is pending, in the backend's words."""


class PoolReport(BaseModel):
    pool: PoolInfo
    pilots: list[Pilot] | None = Field(max_length=MAX_PILOTS)
    """All that have not ended, with those that were started just now. None if the backend cannot list them."""
    fault: Fault | None = None
    """Why it gets no workers, with a dead pilot's last lines. While there is one, other pools are asked first."""


class PoolOrders(BaseModel):
    start: int = 0
    """How many more pilots to start. It stays within `max_workers`."""
    stop: list[str] = []
    """Pilots that are pending and no longer wanted, and those whose workers have left or never came."""
    joined: list[str] = []
    """The pilots that have had a worker. One that has ended stays among them for a few minutes."""
