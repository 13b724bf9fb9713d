"""The bodies of requests, other than specs."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from paceline.formats.files.code_folder import MAX_FILES, Sha256
from paceline.sizes import Bytes
from paceline.spec.environment import VariableName, Word
from paceline.spec.fields import NOT_BOOLEAN, Name, Section


def _no_point(value: Any) -> Any:
    """pydantic would read `1.000`, which is a thousand to much of the world, as 1."""
    if isinstance(value, str) and "." in value:
        raise ValueError("must be a whole number, written with no point")
    return value


def _with_unit(value: Any) -> Any:
    """Whoever types 50 means gigabytes, and a limit of 50 bytes would pause every job. A JSON number is bytes."""
    if isinstance(value, str) and re.fullmatch(r"[0-9]{0,6}(\.[0-9]+)?", value.strip()) and value.strip(" 0."):
        raise ValueError(f"needs its unit, as in {value.strip()[:20]} GB")
    return value


Amount = Annotated[int, Field(ge=0, le=2**31 - 1), NOT_BOOLEAN, BeforeValidator(_no_point)]


class UserLimits(Section):
    """Null is no limit."""

    devices: Amount | None = Field(None, description="Held at once, by all of the user's jobs.")
    queued_jobs: Amount | None = None
    stored_bytes: Annotated[Bytes, Field(le=2**62), BeforeValidator(_with_unit)] | None = Field(
        None, description="Of uploads and checkpoints: a number, or such as 50GB."
    )
    priority: Annotated[int, Field(ge=0, le=1_000_000), NOT_BOOLEAN, BeforeValidator(_no_point)] | None = Field(
        None, description="The highest that a job may ask for. With null, a higher one than 0 counts as 0."
    )


class PlainName(Section):
    name: str = Field(max_length=64)

    @field_validator("name")
    @classmethod
    def _plain(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w .@+-]*", name):
            raise ValueError("must begin with a letter or a digit, and hold only those, spaces and . _ @ + -")
        return name


class NewUser(PlainName):
    limits: UserLimits = Field(default_factory=UserLimits)


class NewWorkerToken(PlainName):
    projects: list[Name] | None = Field(
        None, max_length=1000, description="Its workers run only these projects' jobs. With none, they run any job."
    )


class ChannelUrl(Section):
    url: str = Field(min_length=1, max_length=4000, pattern=r"^[^\x00-\x1f]*$", description="An Apprise URL.")


class NewChannel(ChannelUrl, PlainName):
    pass


class DatasetChanges(Section):
    project: Name | None = Field(description="Null makes it private.")


class BackupHold(Section):
    seconds: Annotated[float, Field(ge=0, le=86_400), NOT_BOOLEAN] = Field(description="From now. 0 ends the hold.")


class SecretName(Section):
    name: VariableName


class SecretValue(Section):
    value: Annotated[Word, Field(min_length=1)]


class Hashes(Section):
    sha256: list[Sha256] = Field(max_length=MAX_FILES)


class UserChanges(Section):
    """What is left out stays as it is."""

    disabled: bool | None = None
    limits: UserLimits = Field(default_factory=UserLimits)
