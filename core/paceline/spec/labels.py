"""Whom a job is shared with, how it is found again, and who hears of it. None of this changes what the job does."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from paceline.spec.environment import is_empty
from paceline.spec.fields import ANY_CASE, Name, Section, listed

MAX_TAGS = 50


def _listed_or_none(value: Any) -> Any:
    return [] if value is None else listed(value)


Tags = Annotated[
    list[Name],
    Field(max_length=MAX_TAGS),
    BeforeValidator(_listed_or_none),
    AfterValidator(lambda tags: list(dict.fromkeys(tags))),
]
Occasion = Annotated[Literal["succeeded", "failed", "cancelled", "paused"], ANY_CASE]


class NotifySpec(Section):
    shorthand = "channel"

    channel: Name = Field(description="One of those that the administrator has set.")
    when: Annotated[list[Occasion], BeforeValidator(listed)] = Field(
        ["succeeded", "failed"], min_length=1, max_length=4
    )


class LabelsSpec(Section):
    project: Name | None = Field(None, exclude_if=is_empty, description="Its members see the job.")
    tags: Tags = Field([], exclude_if=is_empty)
    notify: NotifySpec | None = Field(None, exclude_if=is_empty)


LABELS = frozenset(LabelsSpec.model_fields)


class LabelChanges(Section):
    """What is left out stays as it is."""

    name: Name = "unchanged"
    tags: Tags = Field([], description="All of them, in place of those that it has.")
    project: Name | None = Field(None, description="Null makes it private.")
