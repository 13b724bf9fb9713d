"""Lists, read a page at a time by a key that only grows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import InstrumentedAttribute, Session

Row = TypeVar("Row")


@dataclass(frozen=True)
class Window:
    limit: int = 100
    cursor: int | None = None


@dataclass(frozen=True)
class Page(Generic[Row]):
    items: Sequence[Row]
    next: int | None


def equal_to(table: type[Any], values: Mapping[str, str | None]) -> list[ColumnElement[bool]]:
    """The conditions for those of a list's filters that are given."""
    return [getattr(table, column) == value for column, value in values.items() if value is not None]


def read_page(
    session: Session,
    key: InstrumentedAttribute[int],
    conditions: Sequence[ColumnElement[bool]],
    window: Window,
    *,
    newest_first: bool = False,
    plain: bool = False,
) -> Page[Any]:
    """`plain` gives rows of columns, which are quicker to make than models."""
    query = select(key.class_.__table__ if plain else key.class_).where(*conditions)
    query = query.order_by(key.desc() if newest_first else key).limit(window.limit + 1)
    if window.cursor is not None:
        query = query.where(key < window.cursor if newest_first else key > window.cursor)
    rows = (session.execute(query) if plain else session.scalars(query)).all()
    more = len(rows) > window.limit
    return Page(rows[: window.limit], getattr(rows[-2], key.key) if more else None)
