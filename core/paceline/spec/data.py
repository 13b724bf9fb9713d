"""What a job reads, and how."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from paceline.spec.code import FactorySpec
from paceline.spec.fields import ANY_CASE, NOT_BOOLEAN, Fraction, Name, Section, Share, listed, refuse

DEFAULT_VALIDATION_FRACTION = 0.1
ROLES = ("train", "validation", "test")
"""The fields that name datasets."""


def _square(value: Any) -> Any:
    return [value, value] if isinstance(value, int | str) else value


Names = Annotated[list[Name], BeforeValidator(listed)]
Side = Annotated[int, Field(ge=1, le=4096), NOT_BOOLEAN]


class AugmentSpec(Section):
    """Random changes to each training image. Each is off unless it is given."""

    crop: Annotated[Share, Field(gt=0)] = Field(1.0, description="Zoom in on at least this share of the area.")
    shift: Annotated[int, Field(ge=0, le=4096), NOT_BOOLEAN] = Field(0, description="Move by up to so many pixels.")
    flip: bool = Field(False, description="Mirror half of the images, left to right.")
    color: Share = Field(0.0, description="Change brightness, contrast and saturation by up to this share.")
    erase: Share = Field(0.0, description="The chance of blanking a rectangle.")


class DataSpec(Section):
    shorthand = "train"

    train: Name | None = Field(None, description="An uploaded dataset's name or id, or one such as builtin:digits.")
    validation: Name | None = Field(None, description="A second dataset, scored after each epoch.")
    validation_fraction: Fraction | None = Field(
        None, description="Without `validation`, the share of `train` to hold out: 0.1, or 0 for none."
    )
    test: Name | None = Field(None, description="A dataset that is scored once, at the end, with the best checkpoint.")
    target: Name | None = Field(None, description="The column or array to predict.")
    features: Annotated[Names, Field(min_length=1)] | None = Field(
        None, description="The columns, or the one array, to predict from. By default all but ids, or `x`."
    )
    views: Annotated[list[Annotated[Names, Field(min_length=1)]], Field(min_length=2, max_length=2)] | None = Field(
        None, description="For `multiview`: two arrays, or two lists of columns."
    )
    ignore: Names = Field([], description="Columns to leave out.")
    categories: Names = Field([], description="Columns to read as categories, even if they hold numbers.")
    decimal: Literal[".", ","] | None = Field(None, description="The decimal mark, where a table does not show it.")
    date_order: Annotated[Literal["dmy", "mdy"], ANY_CASE] | None = Field(
        None, description="How to read 01/02/2024, where a table does not show it."
    )
    image_size: Annotated[tuple[Side, Side], BeforeValidator(_square)] | None = Field(
        None, description="The height and width to which image files are resized."
    )
    augment: AugmentSpec | None = None
    dataset: FactorySpec | None = Field(None, description="Your own map-style Dataset, given each dataset as a folder.")

    @model_validator(mode="after")
    def _one_validation_set(self) -> Self:
        if self.validation and self.validation_fraction:
            refuse({("validation_fraction",): "give this or data.validation, not both"})
        if not self.validation and self.validation_fraction is None:
            self.validation_fraction = DEFAULT_VALIDATION_FRACTION
        return self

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
        return {role: name for role in ROLES if (name := getattr(self, role))}
