"""All that decides how a table is decoded. It is the key of the cache, and a checkpoint carries it for later files."""

from pydantic import Field

from paceline.formats.roles import TARGET_NAMES
from paceline.formats.rules import Since
from paceline.formats.tables.headers import TableFormat
from paceline.spec import DataSpec
from paceline_trainers.data.tables.column_formats import Writing


class TableOptions(TableFormat):
    categories: list[str] = Field([])
    literal: list[str] = Field([])
    """The categories in which only an empty cell is missing, so that NA is a value."""
    text: list[str] = Field([])
    whole_text: bool = Field(False, exclude_if=lambda whole: not whole)
    """Whether `text` is kept as it was written, for a tokenizer, and is not cut into n-grams."""
    verbatim: list[str] = Field([])
    """Columns whose cells are also kept as they were written. So is any that has a target's usual name."""
    missing: list[str] = Field([])
    decimal: str | None = None
    date_order: str | None = None
    kinds: dict[str, str] = Field({})
    """How training read each column of quantities: as a number, a date, a clock, a duration or a list."""
    hints: dict[str, str] = Field({})
    """The order of dates that training read a column with."""
    marks: dict[str, str] = Field({})
    """By separator, the decimal mark that the training file showed."""
    writings: dict[str, Writing] = Field({}, exclude_if=lambda writings: not writings)
    """How the training file wrote each column of numbers or dates."""
    every_row: bool = False
    """Whether a row of empty cells counts, as it must where each row gets a prediction."""


def table_options(data: DataSpec, rules: int) -> TableOptions:
    # A usual name is left out, so that a spec into which the target has been written finds the same cache.
    verbatim = [name for name in data.targets if name.lower() not in TARGET_NAMES]
    return TableOptions(
        columns=data.columns,
        sheet=data.sheet,
        rules=rules,
        categories=data.categories + (data.targets if data.label_separator else []),
        literal=data.categories if rules >= Since.LITERAL_CODES else [],
        text=data.text or [],
        verbatim=verbatim + ([data.split.group] if data.split and data.split.group else []),
        missing=data.missing or [],
        decimal=data.decimal,
        date_order=data.date_order,
    )
