"""One column that a model takes, as its training rows had it."""

from typing import Literal

from pydantic import BaseModel


class Feature(BaseModel):
    name: str
    kind: Literal["number", "date", "category", "text"]
    mean: float = 0.0
    std: float = 1.0
    low: float = 0.0
    high: float = 0.0
    unit: float = 0.0
    """If not 0, every training value is a multiple of it."""
    flagged: bool = False
    """Training rows have gaps in it, so the network is told of each."""
    categories: list[str] = []
    spellings: dict[str, str] = {}
    """How the training rows write "true" and "false"."""
    constant: bool = False
    """It had one value in training, which therefore stands in for any other."""
    notation: str | None = None
    """Of numbers that are written as a clock, as a duration or with this unit."""
    order: str | None = None
    """Of the day and the month, if the training file showed it."""
    within: str | None = None
    """The column of lists of which this is one place."""
    width: int = 0
    """Of a text, how many of its n-grams are used."""
