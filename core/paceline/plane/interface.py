"""The calls that a worker makes.

Each but `tell` and `listen` may be repeated, and raises OutageError while a server is down. A call with a ticket
reaches only that attempt, and raises SupersededError once the worker has lost it.

A worker with a token makes the same calls over HTTP, where these annotations check them. So a call's first parameter
is the `ticket`, the `worker` or the `worker_id` that must be that token's.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Annotated, Any, NamedTuple, Protocol, Self

from pydantic import Field

from paceline.formats.lineage import Lineage
from paceline.plane.records import Record, SystemSample
from paceline.plane.visits import MAX_MESSAGE_BYTES, Visit
from paceline.spec.fields import Name
from paceline.spec.resources import Labels
from paceline.states import Directive, ErrorKind, Outcome

Json = dict[str, Any]
Amount = Annotated[int, Field(ge=0, le=2**62)]
Text = Annotated[str, Field(max_length=2000)]
LongText = Annotated[str, Field(max_length=100_000)]
Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"

MAX_INDEX_BYTES = 1 << 30
PREFETCH = 0
"""In place of an attempt's number: the worker is only to get the image of a job that waits, and reaches no more."""


class SupersededError(Exception):
    """The worker's allocation of this attempt is gone, and so it may change nothing."""


@dataclass(frozen=True)
class WorkerInfo:
    """What a worker brings to the cluster."""

    id: Annotated[str, Field(pattern=r"^[A-Za-z0-9-]{1,64}$")]
    name: Name
    accelerator: Annotated[str, Field(pattern="^(cpu|cuda)$")]
    devices: Annotated[int, Field(ge=1, le=1024)]
    platform: Text
    threads: Annotated[int, Field(ge=1, le=65_536)]
    lease_seconds: float
    identity: Text = ""
    """What it is known by again after a restart, if not by its name."""
    device_platforms: list[Text] = field(default_factory=list)
    """Each device's platform, if they are not all alike."""
    labels: Labels = field(default_factory=dict)
    cpus: Amount = 0
    memory: Amount = 0
    """These two are its allocation's, and not its host's."""
    gpu_memory: Annotated[list[Amount], Field(max_length=1024)] = field(default_factory=list)
    """Each device's, if they are GPUs."""
    disk_bytes: Amount | None = None
    """The room that it has for a job's inputs."""
    runs_own_code: bool = True
    """If not, it is given no job that has a script or code of a user's own."""
    sandbox_fault: Text | None = None
    """Why it runs no such code, although it is set to run it in a sandbox."""
    address: Annotated[str, Field(pattern=rf"^({_OCTET}\.){{3}}{_OCTET}$")] | None = None
    """Where its ranks listen in a job that spans workers."""
    runs_images: bool = False
    pool: Name | None = None
    pilot: Name | None = None
    """The pool that started it, and that pool's id for it."""

    def __post_init__(self) -> None:
        if len(self.device_platforms) not in (0, self.devices):
            raise ValueError("device_platforms must have one entry for each device")


def model_of(platform: str) -> str:
    return platform.partition(" with torch ")[0]


class Order(NamedTuple):
    job_id: str
    attempt: int
    directive: Directive
    visits: int = 0
    """How many have been opened to the worker's part of the attempt."""


class Ticket(NamedTuple):
    """A worker's hold on an attempt. Of all who claim one allocation, the first token gets it."""

    worker_id: str
    job_id: str
    attempt: int
    token: str

    @classmethod
    def new(cls, worker_id: str, job_id: str, attempt: int) -> Self:
        return cls(worker_id, job_id, attempt, secrets.token_hex(16))


@dataclass(frozen=True)
class ListedCheckpoint:
    id: str
    step: int
    seconds: float
    details: Json
    files: Json
    """By name: `size`, `sha256` and the object's `key`. For a file in a pack, also its `offset` and the `pack` size."""


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs in order to run its allocation."""

    spec: Json
    owner: str
    by_admin: bool
    pins: Json | None = None
    pause_at: Json | None = None
    nodes: int = 1
    """The number of the attempt's workers."""
    node: int = 0
    """This worker's place among them, from 0."""
    ranks: int = 0
    first_rank: int = 0
    devices: list[int] = field(default_factory=list)
    threads: int = 1
    checkpoints: list[ListedCheckpoint] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    """The fields under which the job has an input."""
    room: int | None = None
    """The bytes that the job's owner may yet store, if there is a limit."""
    compiled: Json = field(default_factory=dict)
    """The job's compiled steps that are for this worker, as a checkpoint's files."""
    image_digest: str | None = None
    neighbours: list[str] = field(default_factory=list)
    """For a job with own code, the addresses of the workers at this one's site, which a sandbox closes."""


@dataclass(frozen=True)
class ListedInput:
    """One of a job's inputs."""

    files: Json
    """As a checkpoint's."""
    name: str = ""
    sha256: str = ""
    is_code_folder: bool = False
    source: str | None = None
    """For a registered dataset, where it lies."""
    listing: str | None = None
    """If its files have versions and no hashes, the key of their `FileListing`, which stands in for `files`."""
    version: int = 0
    size: int = 0
    is_streamed: bool = False
    decoded_bytes: int = 0
    """What the job will decode from it onto the disk, as far as that is known."""


class ControlPlane(Protocol):
    def register(self, worker: WorkerInfo) -> None:
        """Join. An earlier worker of the same name is retired, so its jobs move at once."""

    def heartbeat(self, worker: WorkerInfo, draining: bool, sample: SystemSample | None = None) -> list[Order]:
        """Renew the lease, and get an order for each allocation. Raises ConflictError if the worker was replaced.

        Now and then it brings the next point of the worker's system curves, which so takes no call of its own.
        """

    def set_faulty(self, worker_id: str, reasons: dict[Annotated[int, Field(ge=0, lt=1024)], LongText]) -> None:
        """These devices, and no others of the worker, are out of service."""

    def set_room(self, worker_id: str, disk_bytes: int) -> None:
        """Its `disk_bytes` have changed."""

    def retire(self, worker_id: str) -> None: ...

    def leave_if_idle(self, worker_id: str) -> bool:
        """Drain the worker, unless it has a job or one is about to use it. Returns whether it may now leave."""

    def deletions(self) -> float:
        """How many datasets have ever been deleted."""

    def pace(self) -> float:
        """The seconds that an attempt is to leave between two reports that can wait, as the service is busy."""

    def gone(self, hashes: set[str]) -> set[str]:
        """Those of these hashes that no dataset has, and no file of a code folder."""

    def claim(self, ticket: Ticket) -> Assignment: ...

    def secrets(self, ticket: Ticket) -> dict[str, str]:
        """Those that the job's spec names. Raises NotFoundError for one that cannot be had."""

    def input(self, ticket: Ticket, field: str) -> ListedInput | None:
        """None if it was deleted, or is no longer shared with the job's owner."""

    def stored_models(self, ticket: Ticket, repository: str) -> list[str]:
        """The commits of a hub's model that the job's owner has stored, as ID@COMMIT, with the newest last."""

    def use_model(self, ticket: Ticket, name: str, files: Mapping[str, IO[bytes]]) -> None:
        """Make a commit the job's base model. Its `files` are needed only if it is not stored yet."""

    def pin_image(self, ticket: Ticket, digest: Digest) -> str:
        """Propose what the job's image is. Returns the first proposal, which holds for all workers and attempts."""

    def lineage(self, ticket: Ticket) -> Lineage:
        """What the attempt's checkpoints are made from, once its base model is stored."""

    def rendezvous(self, ticket: Ticket) -> Json | None:
        """What the attempt's workers have told each other."""

    def report(self, ticket: Ticket, batch: int, records: Sequence[Record]) -> bool:
        """Apply a batch once. Batches count up from 1. Returns whether it left the job's owner out of room."""

    def size(self, ticket: Ticket, field: str | None, key: str) -> int:
        """Of an object of that input or, with no field, of the job's checkpoints. Any other is a MissingObjectError."""

    def read(
        self, ticket: Ticket, field: str | None, key: str, start: int, stop: int, version: str | None = None
    ) -> bytes:
        """A listed file has its name for a key. Raises ChangedObjectError if it no longer has its version."""

    def read_index(self, ticket: Ticket, field: str, name: str, start: Amount) -> bytes:
        """The next block of what a job of the same owner stored for that input's dataset; empty at its end.

        Raises MissingObjectError if none did.
        """

    def write_index(self, ticket: Ticket, field: str, name: str, file: IO[bytes]) -> None: ...

    def has_objects(self, ticket: Ticket) -> bool:
        """Whether the object store has anything of the job's."""

    def write(self, ticket: Ticket, save: str, number: int, file: IO[bytes]) -> str:
        """Store one of the objects of a save, whose name is unique in the attempt. Returns its key."""

    def make_room(self, ticket: Ticket) -> None:
        """Return once the checkpoints that have been dropped are deleted."""

    def visit(self, ticket: Ticket, number: Amount) -> Visit:
        """What one of the `visits` of an order is for. This and the next two raise ConflictError once it has ended."""

    def tell(
        self, ticket: Ticket, number: Amount, message: Annotated[bytes, Field(max_length=MAX_MESSAGE_BYTES)]
    ) -> bool:
        """Pass a message to the visitor. False if there was no room for it within a few seconds."""

    def listen(self, ticket: Ticket, number: Amount) -> bytes:
        """The visitor's next message. Empty if none came within a few seconds."""

    def end(
        self, ticket: Ticket, outcome: Outcome | None, message: LongText | None, error_kind: ErrorKind | None
    ) -> None:
        """Free the worker's devices."""

    def abandon(self, ticket: Ticket) -> None:
        """Have whatever the attempt stored and could not list removed. It is also for a worker that has lost it."""
