"""The base class and the field types that every section of a spec is made of."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import InitErrorDetails, PydanticCustomError

from paceline.errors import unknown


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def listed(value: Any) -> Any:
    """One item, where a list is wanted, is a list of it."""
    return [value] if isinstance(value, str | int | float | dict) else value


NOT_BOOLEAN = BeforeValidator(_no_boolean)
ANY_CASE = BeforeValidator(_lower)

Count = Annotated[int, Field(ge=1, le=2**31 - 1), NOT_BOOLEAN]
Positive = Annotated[float, Field(gt=0, le=1e30, allow_inf_nan=False), NOT_BOOLEAN]
NonNegative = Annotated[float, Field(ge=0, le=1e30, allow_inf_nan=False), NOT_BOOLEAN]
Fraction = Annotated[float, Field(ge=0, lt=1, allow_inf_nan=False), NOT_BOOLEAN]
Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False), NOT_BOOLEAN]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]


def is_auto(value: object) -> bool:
    return _lower(value) == "auto"


def auto_or(other: Any) -> WrapValidator:
    """For a field that is `auto` or of the `other` type. A plain union would report an error for each of the two."""
    adapter = TypeAdapter(other)
    return WrapValidator(lambda value, _: "auto" if is_auto(value) else adapter.validate_python(value))


def optional(description: str) -> Any:
    """A field that is written out only if it is given, so that specs without it keep the form that they had."""
    return Field(None, description=description, exclude_if=lambda value: value is None)


class Section(BaseModel):
    """A mapping in a spec. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)

    shorthand: ClassVar[str | None] = None
    """The key that a bare word stands for, so that `optimizer: SGD` means `optimizer: {name: SGD}`."""

    @model_validator(mode="before")
    @classmethod
    def _as_people_write_it(cls, value: Any) -> Any:
        if value is None:  # a heading with nothing under it
            return {}
        return {cls.shorthand: value} if cls.shorthand and isinstance(value, str) else value

    def replace(self, **changes: Any) -> Self:
        """A copy with these values, which are not validated."""
        return self.model_copy(update=changes)

    def fill(self, **defaults: Any) -> Self:
        """A copy that has these values in the fields that are None or `auto`."""
        return self.replace(**{name: each for name, each in defaults.items() if getattr(self, name) in (None, "auto")})


def tagged(key: str, default: str | None = None) -> BeforeValidator:
    """Prepare one of several sections, told apart by `key`, which may stand alone and in any letter case."""

    def prepare(value: Any) -> Any:
        if isinstance(value, str):
            value = {key: value}
        if value is None and default:
            value = {}
        if isinstance(value, dict) and (tag := value.get(key, default)) is not None:
            return {**value, key: _lower(tag)}
        return value

    return BeforeValidator(prepare)


def check_arguments(owner: str, args: dict[str, Any], types: Mapping[str, Any]) -> dict[tuple[str, ...], str]:
    """Convert the `args` of one of torch's classes to their types, in place. Returns what is wrong, for `refuse`."""
    wrong: dict[tuple[str, ...], str] = {}
    for key, value in args.items():
        if key not in types:
            wrong["args", key] = unknown(f"{owner} argument", key, types)
            continue
        adapter = TypeAdapter(types[key])
        try:
            args[key] = adapter.dump_python(adapter.validate_python(value), mode="json")
        except ValidationError as error:
            wrong["args", key] = error.errors()[0]["msg"].removeprefix("Value error, ")
    return wrong


def refuse(messages: Mapping[tuple[str, ...], str]) -> None:
    """From inside a validator, fail each of the given fields below the one being validated."""
    if messages:
        details = [
            InitErrorDetails(type=PydanticCustomError("spec", "{text}", {"text": text}), loc=path, input=None)
            for path, text in messages.items()
        ]
        raise ValidationError.from_exception_data("spec", details)
