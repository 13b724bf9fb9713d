"""How the control plane's calls look over HTTP. Both ends derive that from the interface's annotations.

A call is `POST /v1/plane/NAME` with its arguments as a JSON object. A file among them is stored first, below the
attempt's own prefix, and travels as its key. So does the whole object if it is too large for one request.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Annotated, Any, NamedTuple, Protocol, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model

from paceline import errors
from paceline.formats.checkpoint import CheckpointError
from paceline.formats.files.streams import DataError
from paceline.plane.interface import ControlPlane, Json, Order, SupersededError, Ticket, WorkerInfo
from paceline.plane.pieces import Piece
from paceline.plane.records import SystemSample

VERSION_HEADER = "Paceline-Version"
ARGUMENTS_HEADER = "Paceline-Arguments"
"""They go here if the body is a piece."""
MAX_CALL_BYTES = 1 << 28
MAX_HOLD_SECONDS = 3.0
"""How long a heartbeat's reply waits for news. A worker that is silent for 5 s is offered nothing."""
MAX_FILES = 10_000
"""In one call."""
LINK_SECONDS = 60
WAITING = ("visit", "tell", "listen")
"""The calls that wait for a visitor."""
STAGED = "sent"
"""How the saves begin that hold only a call's files."""

_KINDS = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, errors.PacelineError)]
ERRORS: dict[str, type[Exception]] = {
    each.__name__: each for each in (*_KINDS, SupersededError, CheckpointError, DataError)
}
"""Those that cross. Any other crosses as the nearest of its bases."""


class Welcome(BaseModel):
    version: str
    token: str
    """Its name."""
    settings: Json


class Poll(BaseModel):
    """A heartbeat. Its reply comes as soon as the orders are not the `known` ones, and otherwise after `seconds`."""

    worker: WorkerInfo
    draining: bool
    known: list[Order]
    seconds: float = Field(ge=0, le=MAX_HOLD_SECONDS)
    sample: SystemSample | None = None


class News(BaseModel):
    orders: list[Order]
    deletions: float = 0
    pace: float = 0


class Staged(BaseModel):
    ticket: Ticket
    key: str


class Link(NamedTuple):
    key: str
    url: str | None


class RemoteCalls(ControlPlane, Protocol):
    """The further calls by which objects move."""

    def link(self, ticket: Ticket, field: str | None, key: str, version: str | None, stored: str) -> str | None:
        """A URL that reads `stored`, which is the object or one of its pieces. None unless it lies in S3."""

    def link_piece(self, ticket: Ticket, piece: Piece) -> Link:
        """The object's key, and a URL to put this piece to."""

    def write_piece(self, ticket: Ticket, piece: Piece, file: IO[bytes]) -> str:
        """Returns the object's key."""


_AS_KEYS: dict[object, object] = {
    IO[bytes]: str,
    Mapping[str, IO[bytes]]: Annotated[dict[str, str], Field(max_length=MAX_FILES)],
}
_CONFIG = ConfigDict(ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64")


@dataclass(frozen=True)
class Call:
    name: str
    function: Callable[..., Any]

    @cached_property
    def hints(self) -> dict[str, Any]:
        return get_type_hints(self.function, include_extras=True)

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.Signature(list(inspect.signature(self.function).parameters.values())[1:])

    @cached_property
    def files(self) -> list[str]:
        """The parameters that are a file, or files by name."""
        return [name for name, kind in get_type_hints(self.function).items() if kind in _AS_KEYS]

    @cached_property
    def arguments(self) -> type[BaseModel]:
        fields: dict[str, Any] = {
            name: (
                _AS_KEYS[self.hints[name]] if name in self.files else self.hints[name],
                ... if each.default is each.empty else each.default,
            )
            for name, each in self.signature.parameters.items()
        }
        return create_model(self.name, __config__=_CONFIG, **fields)

    @cached_property
    def result(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.hints["return"])

    @property
    def gives_bytes(self) -> bool:
        return self.hints["return"] is bytes


def with_files(value: Any, change: Callable[[Any], Any]) -> Any:
    return {name: change(each) for name, each in value.items()} if isinstance(value, Mapping) else change(value)


def are_compatible(version: str, other: str) -> bool:
    """A patch release changes no call."""
    return version.split(".")[:2] == other.split(".")[:2]


CALLS = {
    name: Call(name, function)
    for name, function in inspect.getmembers(RemoteCalls, inspect.isfunction)
    # A heartbeat is a `Poll`, whose reply has the next two. An object is written as its pieces.
    if not name.startswith("_") and name not in ("heartbeat", "deletions", "pace", "write")
}
