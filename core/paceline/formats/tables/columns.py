"""Finds a table's columns by the names that a spec, or another table, gives them."""

import re
from collections.abc import Callable, Iterable


def column_finder(columns: Iterable[str]) -> Callable[[str], str | None]:
    """Gives the column of a name or, failing that, the only one that differs from it just in case or spacing."""
    exact = set(columns)
    alike: dict[str, str | None] = {}
    for column in exact:
        folded = _folded(column)
        alike[folded] = None if folded in alike else column
    return lambda name: name if name in exact else alike.get(_folded(name))


def _folded(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()
