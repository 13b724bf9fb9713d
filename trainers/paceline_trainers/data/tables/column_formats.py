"""How a column of numbers or dates was written. A checkpoint keeps it, so that later files are read alike."""

from pydantic import BaseModel


class Writing(BaseModel):
    mark: str | None = None
    """The decimal mark."""
    sign: str | None = None
    """The currency sign or the per cent sign."""
    century: int | None = None
    """The first of the hundred years in which a year of two digits lies."""
    serial: str | None = None
    """Of dates that are written as numbers, what those count."""
