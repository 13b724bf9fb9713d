"""How a spec names another job, which is then its parent."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, TypeAdapter, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from paceline.formats.checkpoint import FileName
from paceline.names import is_model_reference
from paceline.spec.fields import Name, Section, optional

BEST = "best"
_ID = re.compile(r"(job|sweep)-[0-9a-f]{12}(@\S+)?")
_NAME = TypeAdapter[str](Name, config=Section.model_config)

Use = Literal["after", "warm_start", "predict", "model", "files"]
"""`model` is the checkpoint as `from_pretrained` reads it, and `files` are the checkpoint's own."""


class Parent(NamedTuple):
    """Whichever field names a job, this is what it asks for."""

    job: str
    """The id of a job or of a sweep, or `model:NAME@ALIAS`."""
    checkpoint: str = BEST
    use: Use = "files"
    path: str | None = None
    """One file or folder of the checkpoint."""

    @classmethod
    def parse(cls, text: str, use: Use = "files") -> "Parent | None":
        """From ID, ID@CHECKPOINT or model:NAME@ALIAS. None for any other text, such as a dataset's name."""
        if is_model_reference(text):
            return cls(text, use=use)
        job, _, checkpoint = text.partition("@")
        return cls(job, checkpoint or BEST, use) if _ID.fullmatch(text) else None

    def __str__(self) -> str:
        return f"{self.path} of {self.job}" if self.path else self.job


def _tidy(path: Any) -> Any:
    return path.removeprefix("./").rstrip("/") if isinstance(path, str) else path


InnerPath = Annotated[FileName | None, BeforeValidator(_tidy)]


def name_or(section: type[Section]) -> WrapValidator:
    """For a field that has a dataset's name, or this section. A union would report an error for each of the two."""

    def validate(value: Any, _: ValidatorFunctionWrapHandler) -> str | Section:
        is_section = Parent.parse(value.strip()) if isinstance(value, str) else isinstance(value, dict | section)
        return section.model_validate(value) if is_section else _NAME.validate_python(value)

    return WrapValidator(validate)


class ParentSection(Section):
    """A section for which a bare id may stand."""

    @model_validator(mode="before")
    @classmethod
    def _bare_id(cls, value: Any) -> Any:
        if isinstance(value, str) and (parent := Parent.parse(value.strip())):
            return {"job": parent.job, "checkpoint": parent.checkpoint}
        return value


class OutputSpec(ParentSection):
    """Files of another job's checkpoint, as data."""

    job: Name = Field(description="The id of the job that makes them.")
    checkpoint: Name = Field(BEST, description="`best`, `latest` or a checkpoint's id.")
    path: InnerPath = optional("One file or folder of the checkpoint.")

    @property
    def parent(self) -> Parent:
        return Parent(self.job, self.checkpoint, "files", self.path)

    def __str__(self) -> str:
        return str(self.parent)


DataName = Annotated[Name | OutputSpec, name_or(OutputSpec)]
