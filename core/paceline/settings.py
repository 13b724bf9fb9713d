"""Settings, read from PACELINE_* environment variables."""

import re
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from paceline.errors import PacelineError
from paceline.formats.limits import Limits
from paceline.sizes import Bytes
from paceline.spec.fields import ANY_CASE

MEMORY_BROKER = "memory://"
_SERVICE_WIDE = (
    *("allow_user_code", "lease_seconds", "stall_seconds", "grace_seconds", "max_grace_seconds"),
    *("max_output_bytes", "max_upload_bytes", "sandbox_network"),
)


def _split(value: object) -> object:
    return [word.strip() for word in value.split(",") if word.strip()] if isinstance(value, str) else value


def _host_and_port(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not (found := re.fullmatch(r"([\w.-]+):(\d+)", value, re.ASCII)):
        raise ValueError(f'write "{value}" as HOST:PORT, such as 127.0.0.1:3128')
    return found.groups()


Words = Annotated[list[str], NoDecode, BeforeValidator(_split)]
Endpoint = Annotated[tuple[str, Annotated[int, Field(ge=1, le=65_535)]], BeforeValidator(_host_and_port)]


class Settings(BaseSettings, Limits):
    model_config = SettingsConfigDict(env_prefix="PACELINE_", env_ignore_empty=True, validate_default=True)

    url: str | None = None
    token: SecretStr | None = None
    worker_token: SecretStr | None = None
    public_url: str | None = None
    """The address at which users reach the dashboard, for the links in notifications."""
    home: Path = Path("~/.paceline")
    # These two may hold passwords.
    database_url: SecretStr | None = None
    broker_url: SecretStr = SecretStr(MEMORY_BROKER)
    storage_url: str | None = None
    allow_user_code: Annotated[bool | Literal["sandboxed"], ANY_CASE] = False
    sandbox_paths: Words = []
    """Further files and folders that sandboxed code may read."""
    sandbox_network: Annotated[Literal["auto", "own", "host"], ANY_CASE] = "auto"
    """`auto` gives a job on one worker a network of its own, and one that spans workers the host's."""
    sandbox_closed: Annotated[list[IPv4Network], NoDecode, BeforeValidator(_split)] = []
    """Further addresses that a network of a job's own does not reach."""
    sandbox_open: Annotated[list[Endpoint], NoDecode, BeforeValidator(_split)] = []
    """The servers that it reaches although their addresses are closed."""
    default_limits: bool = True
    """Whether own code is held to its share of a worker, where its spec names no amount."""
    cgroups: bool = True
    """Whether a worker makes cgroups for its jobs, if it may."""
    secret_key: SecretStr | None = None
    max_output_bytes: Bytes = ByteSize(200 << 30)
    """Of a script's output folder, on each worker."""
    rank_env: Words = []
    """Further variables that ranks may see, by name or pattern."""
    data_roots: Words = []
    """The folders and s3:// prefixes from which datasets may be registered."""
    lease_seconds: float = Field(15, ge=2, le=3600)
    stall_seconds: float = Field(600, ge=1, le=7 * 86_400)
    grace_seconds: float = Field(30, ge=1, le=86_400)
    """How long a job that must stop may go without progress before it is killed."""
    max_grace_seconds: float | None = Field(None, ge=1, le=3600)
    """The most that a script gets of its `grace_seconds`."""
    device_check_seconds: float = Field(60, ge=1, le=86_400)
    """How often a device that is out of service is tested again."""
    max_queued_jobs: int = Field(20_000, ge=1)
    max_streams: int = Field(500, ge=1)
    """Streams and long polls that one user may hold open on one API."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """`auto` is text on a terminal, and JSON elsewhere."""
    max_upload_bytes: Bytes = ByteSize(100 << 30)
    transfer_seconds: float = Field(60, ge=1, le=86_400)
    """How long a request's body may stall, and how long a checkpoint is kept after a download of it."""
    cache_bytes: Bytes = ByteSize(50 << 30)
    stream_cache_bytes: Bytes = ByteSize(10 << 30)
    """The most that a job keeps of streamed data, on each worker."""

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @classmethod
    def load(cls, home: Path | None = None) -> "Settings":
        try:
            return cls(home=home) if home else cls()
        except ValidationError as error:
            faults = [(str(each["loc"][0]), each["msg"].removeprefix("Value error, ")) for each in error.errors()]
            lines = [f"PACELINE_{name.upper()}: {message}" for name, message in faults]
            raise PacelineError("\n".join(lines)) from None

    def for_workers(self) -> dict[str, Any]:
        """What a service tells the workers that join it with a token."""
        return self.model_dump(mode="json", include={*_SERVICE_WIDE, *Limits.model_fields})

    def following(self, service: dict[str, Any]) -> Self:
        """A token worker's. What its own machine sets wins, except for the lease, which the scheduler judges."""
        own = self.model_fields_set - {"lease_seconds"}
        return self.model_copy(update={name: service[name] for name in self.for_workers().keys() - own})

    @property
    def limits(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in Limits.model_fields})

    @property
    def longest_grace(self) -> float:
        return self.max_grace_seconds or 2 * self.grace_seconds

    @property
    def database(self) -> str:
        return self.database_url.get_secret_value() if self.database_url else f"sqlite:///{self.home}/paceline.db"

    @property
    def storage(self) -> str:
        return self.storage_url or (self.home / "objects").as_uri()
