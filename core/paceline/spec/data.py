"""What a job reads, and how."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints, TypeAdapter, model_validator

from paceline.spec.code import FactorySpec
from paceline.spec.fields import ANY_CASE, NOT_BOOLEAN, Fraction, Name, Section, Share, listed, optional, refuse
from paceline.spec.parents import DataName

DEFAULT_VALIDATION_FRACTION = 0.1
ROLES = ("train", "validation", "test")
"""The fields that name datasets."""


def _square(value: Any) -> Any:
    return [value, value] if isinstance(value, int | str) else value


Names = Annotated[list[Name], BeforeValidator(listed)]
Side = Annotated[int, Field(ge=1, le=4096), NOT_BOOLEAN]
Seed = Annotated[int, Field(ge=0, le=2**63 - 1), NOT_BOOLEAN]
Streaming = bool | Annotated[Literal["auto"], ANY_CASE]

_NAMES = TypeAdapter[list[str]](Annotated[Names, Field(min_length=1)], config=Section.model_config)


def _distinct(value: Any) -> list[str]:
    # By hand, as a union would report one error for each of its members.
    names = _NAMES.validate_python(value)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f'names "{repeated[0]}" twice')
    return names


def _one_or_several(value: Any) -> Any:
    return value if value is None else names[0] if len(names := _distinct(value)) == 1 else names


def _names_or_numbered(value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() != "numbered":
        raise ValueError("must be a list with a name for each column, or `numbered`")
    return value if value is None else "numbered" if isinstance(value, str) else _distinct(value)


Targets = Annotated[Name | list[Name] | None, BeforeValidator(_one_or_several)]
ColumnNames = Annotated[list[Name] | Literal["numbered"] | None, BeforeValidator(_names_or_numbered)]
Separator = Annotated[str, StringConstraints(min_length=1, max_length=8, strip_whitespace=False, pattern=r"^[^\x00]*$")]


class AugmentSpec(Section):
    """Random changes to each training image. Each is off unless it is given."""

    crop: Annotated[Share, Field(gt=0)] = Field(1.0, description="Zoom in on at least this share of the area.")
    shift: Annotated[int, Field(ge=0, le=4096), NOT_BOOLEAN] = Field(0, description="Move by up to so many pixels.")
    flip: bool = Field(False, description="Mirror half of the images, left to right.")
    color: Share = Field(0.0, description="Change brightness, contrast and saturation by up to this share.")
    erase: Share = Field(0.0, description="The chance of blanking a rectangle.")


class SplitSpec(Section):
    """How the validation rows are taken from the training set."""

    random: bool = Field(
        False,
        exclude_if=lambda on: not on,
        description="Shuffle the rows, whatever ties them. `split: random` is short for it.",
    )
    group: Name | None = Field(None, description="A column whose rows stay together, on one side.")
    time: Name | None = Field(None, description="A column of dates or numbers. The latest rows are held out.")
    folds: Annotated[int, Field(ge=2, le=1000), NOT_BOOLEAN] | None = Field(None, description="For cross-validation.")
    fold: Annotated[int, Field(ge=0), NOT_BOOLEAN] | None = Field(None, description="The one to hold out, from 0.")
    seed: Seed | None = Field(None, description="By default the job's seed.")

    @model_validator(mode="before")
    @classmethod
    def _bare_word(cls, value: Any) -> Any:
        if isinstance(value, str) and value.strip().lower() != "random":
            raise ValueError("must be `random`, or a mapping such as {group: COLUMN} or {time: COLUMN}")
        return {"random": True} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if self.random:
            refuse({(name,): "give this or random, not both" for name in ("group", "time") if getattr(self, name)})
        if self.time:
            refuse({(name,): "give this or time, not both" for name in ("group", "folds") if getattr(self, name)})
        if self.fold is not None and not self.folds:
            refuse({("fold",): "needs data.split.folds"})
        if self.folds and (self.fold or 0) >= self.folds:
            refuse({("fold",): f"counts from 0, and so must be less than {self.folds}"})
        self.fold = (self.fold or 0) if self.folds else None
        return self

    @property
    def column(self) -> str | None:
        return self.group or self.time


class DataSpec(Section):
    shorthand = "train"

    train: DataName | None = Field(
        None, description="An uploaded dataset's name or id, one such as builtin:digits, or another job's output."
    )
    validation: DataName | None = Field(None, description="A second dataset, scored after each epoch.")
    validation_fraction: Fraction | None = Field(
        None, description="Without `validation`, the share of `train` to hold out: 0.1, or 0 for none."
    )
    split: SplitSpec | None = optional(
        "Hold out whole groups, the latest rows, one fold, or rows at `random`. By default, a split that does not leak."
    )
    test: DataName | None = Field(
        None, description="A dataset that is scored once, at the end, with the best checkpoint."
    )
    target: Targets = Field(None, description="The column or array to predict, or a list of columns.")
    label_separator: Separator | None = optional("What stands between the labels of a multi-label target column.")
    features: Annotated[Names, Field(min_length=1)] | None = Field(
        None, description="The columns, or the one array, to predict from. By default all but ids, or `x`."
    )
    views: Annotated[list[Annotated[Names, Field(min_length=1)]], Field(min_length=2, max_length=2)] | None = Field(
        None, description="For `multiview`: two arrays, or two lists of columns."
    )
    ignore: Names = Field([], description="Columns to leave out.")
    categories: Names = Field([], description="Columns to read as categories, even if they hold numbers.")
    text: Names | None = optional("Columns to read as free text.")
    max_tokens: Annotated[int, Field(ge=2, le=2**20), NOT_BOOLEAN] | None = optional(
        "For a pretrained model, the length at which a row is cut."
    )
    pack: bool | None = optional(
        "For a language model, fill each row of `max_tokens` with documents. By default, plain text is packed."
    )
    missing: Names | None = optional("Further numbers or words that mark a missing value, such as -999.")
    columns: ColumnNames = optional("The names for a file with no header, or `numbered`.")
    sheet: Name | None = optional("The sheet of a workbook that holds the table.")
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark, where a table does not show it.")
    date_order: Annotated[Literal["dmy", "mdy"], ANY_CASE] | None = Field(
        None, description="How to read 01/02/2024, where a table does not show it."
    )
    image_size: Annotated[tuple[Side, Side], BeforeValidator(_square)] | None = Field(
        None, description="The height and width to which image files are resized."
    )
    stream: Streaming = Field(
        "auto",
        exclude_if=lambda way: way == "auto",
        description="Read the data where it lies, a block at a time. `auto` does so for a large dataset.",
    )
    rules: Literal[2] | None = optional("Read and split the data as release 0.2.0 did.")
    augment: AugmentSpec | None = None
    dataset: FactorySpec | None = Field(None, description="Your own map-style Dataset, given each dataset as a folder.")
    workers: Annotated[int, Field(ge=0, le=256), NOT_BOOLEAN] | None = optional(
        "For each rank, the processes that load the rows of `dataset` ahead of the step."
    )

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.validation and self.validation_fraction:
            refuse({("validation_fraction",): "give this or data.validation, not both"})
        if not self.validation and self.validation_fraction is None:
            self.validation_fraction = DEFAULT_VALIDATION_FRACTION
        return self

    @model_validator(mode="after")
    def _split_has_rows_to_take(self) -> Self:
        if self.split and self.validation:
            refuse({("split",): "give this or data.validation, not both"})
        if self.split and not (self.split.folds or self.validation_fraction):
            refuse({("split",): "needs a data.validation_fraction above 0"})
        if self.split and self.split.column and self.dataset:
            refuse({("split",): "data.dataset has no columns to split by; give data.validation"})
        return self

    @model_validator(mode="after")
    def _one_reading_of_a_column(self) -> Self:
        if self.label_separator and len(self.targets) > 1:
            refuse({("label_separator",): "is for one target column, and data.target names several"})
        for name in self.text or []:
            for field in ("targets", "categories", "ignore"):
                if name in getattr(self, field):
                    refuse({("text",): f'"{name}" is also in data.{field.replace("targets", "target")}'})
        return self

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else self.target or []

    @model_validator(mode="after")
    def _views_stand_alone(self) -> Self:
        if self.views:
            refuse(
                {
                    (name,): "give this or data.views, not both"
                    for name in ("features", "dataset")
                    if getattr(self, name)
                }
            )
            if set(self.views[0]) == set(self.views[1]):
                refuse({("views",): "names the same view twice; for two augmentations, leave it out"})
        return self

    def by_view(self) -> list[Self]:
        """For each view, this section with that view as its features. Without views, this section itself."""
        return [self.replace(features=view) for view in self.views] if self.views else [self]

    def datasets(self) -> dict[str, str]:
        """The datasets that the job reads, by the field that names each."""
        return {role: str(name) for role in ROLES if (name := getattr(self, role))}
