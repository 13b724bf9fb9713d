"""What a job asks of the workers that run it."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, TypeAdapter, ValidationError, model_validator

from paceline.errors import PacelineError
from paceline.sizes import Bytes
from paceline.spec.environment import OR_EMPTY, is_empty
from paceline.spec.fields import ANY_CASE, NOT_BOOLEAN, Count, Name, Section, listed, optional, refuse

MAX_LABELS = 50
NO_DEVICE: dict[tuple[str, ...], str] = {("resources", "devices"): "must be 1 or more; only a script can take none"}


def shown_bytes(count: int) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ").replace(".0 ", " ")


def _large(size: int) -> int:
    """A small number is likelier to lack its unit than to mean bytes."""
    if not 10**6 <= size <= 2**62:
        raise ValueError("must be a size of 1MB or more, with its unit, such as 64GB or 64GiB")
    return int(size)


def _label_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_./-]{0,99}", name):
        raise ValueError("is no name for a label, which has up to 100 letters, digits and any of _ . / -")
    return name


def _as_words(value: Any) -> Any:
    """YAML reads `spot: true` as a boolean, and `--label spot=true` is a word."""
    values = listed(value)
    return (
        [str(each).lower() if isinstance(each, bool) else each for each in values]
        if isinstance(values, list)
        else values
    )


Devices = Annotated[int, Field(ge=1, le=4096), NOT_BOOLEAN]
Processes = Annotated[int, Field(ge=16, le=1 << 22), NOT_BOOLEAN]
Size = Annotated[Bytes, AfterValidator(_large)]
LabelName = Annotated[str, ANY_CASE, AfterValidator(_label_name)]
Labels = Annotated[dict[LabelName, Name], Field(max_length=MAX_LABELS)]
AnyOf = Annotated[list[Name], Field(min_length=1, max_length=50), BeforeValidator(_as_words)]


class ResourcesSpec(Section):
    devices: Annotated[int, Field(ge=0, le=4096), NOT_BOOLEAN] = Field(1, description="A script may take none.")
    min_devices: Devices | None = optional("It runs on anything from this to `devices`, and moves by itself.")
    max_threads: Count | None = optional("A rank's threads, if its share of the cores has so many.")
    accelerator: Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE] = "auto"
    require: Annotated[dict[LabelName, AnyOf], OR_EMPTY] = Field(
        {},
        max_length=MAX_LABELS,
        exclude_if=is_empty,
        description="Labels that each worker must have. A list means any of them.",
    )
    gpu_memory: Size | None = optional("The least that each device must have.")
    memory: Size | None = optional("What it gets on each worker, and is held to. By default, its devices' share.")
    cpus: Count | None = optional("The cores that it gets on each worker, and is held to. By default, that share.")
    disk: Size | None = optional("The most that it may write on each worker. By default, that share.")
    processes: Processes | None = optional("The most on each worker, with their threads. By default, that share.")
    max_workers: Count | None = optional("1 keeps the job on one machine.")

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.fewest > self.devices:
            refuse({("min_devices",): f"is {self.min_devices}, above devices, which is {self.devices}"})
        if self.gpu_memory and (self.accelerator == "cpu" or not self.devices):
            refuse({("gpu_memory",): "does not apply to a job that takes no GPU"})
        return self

    @property
    def fewest(self) -> int:
        """The devices that the job needs in order to start."""
        return self.min_devices or self.devices


def parse_labels(words: Iterable[str] | None) -> dict[str, str]:
    """Of the options `--label KEY=VALUE`."""
    labels: dict[str, str] = {}
    for word in words or ():
        name, _, value = map(str.strip, word.partition("="))
        try:
            labels = TypeAdapter(Labels).validate_python({name: value} | labels)
        except ValidationError:
            rule = f"give up to {MAX_LABELS}, each as KEY=VALUE, whose key has only letters, digits and _ . / -"
            raise PacelineError(f"--label {word[:200]!r}: {rule}") from None
        if labels[name.lower()] != value:
            raise PacelineError(f"--label {name} is given twice, and a worker has one value for each label")
    return dict(sorted(labels.items()))
