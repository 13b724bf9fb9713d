"""What a job asks of the workers that run it."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, model_validator

from paceline.spec.environment import OR_EMPTY, is_empty
from paceline.spec.fields import ANY_CASE, NOT_BOOLEAN, Count, Name, Section, listed, optional, refuse

MAX_LABELS = 50
NO_DEVICE: dict[tuple[str, ...], str] = {("resources", "devices"): "must be 1 or more; only a script can take none"}


def _with_unit(value: Any) -> Any:
    """Kubernetes writes 64Gi."""
    return f"{value.strip()}B" if isinstance(value, str) and value.strip().lower().endswith("i") else value


def _no_mere_number(size: ByteSize) -> int:
    if size < 10**6:
        raise ValueError("must be 1MB or more; give its unit, as in 64GB")
    return int(size)


def _as_words(value: Any) -> Any:
    """YAML reads `spot: true` as a boolean, and `--label spot=true` is a word."""
    values = listed(value)
    return [str(each).lower() if isinstance(each, bool) else each for each in values] if values else values


Devices = Annotated[int, Field(ge=1, le=4096), NOT_BOOLEAN]
Size = Annotated[ByteSize, Field(le=2**62), BeforeValidator(_with_unit), NOT_BOOLEAN, AfterValidator(_no_mere_number)]
LabelName = Annotated[str, ANY_CASE, Field(pattern=r"^[a-z0-9][a-z0-9_./-]{0,99}$")]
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
    memory: Size | None = optional("Set aside for it on each worker. By default, its devices' share.")
    cpus: Count | None = optional("Cores set aside for it on each worker. By default, its devices' share.")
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
