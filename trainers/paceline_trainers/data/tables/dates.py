"""Dates that a cell alone does not settle: years of two digits, and the numbers that programs save dates as."""

import re

import numpy as np

from paceline_trainers.data.cache import NumpyArray
from paceline_trainers.data.moments import DAY

RECENT = 2030
"""No one is born later. It is not read from the clock, as a file must give the same model on any day."""
SERIALS = {
    "days": (10_000, 73_051, DAY, 25_569),
    "seconds": (3e8, 1.9e9, 1, 0),
    "milliseconds": (3e11, 1.9e12, 1e-3, 0),
}
"""A spreadsheet's days and Unix times: where a column's median lies, the seconds in one, and the value in 1970."""

_BIRTHS = re.compile(r"(?i)birth|(?<![a-z])(born|dob)(?![a-z])")
_DATED = re.compile(
    r"(?i)(?<!up)(?<!i)(?<!to)(?<!to.)date(?!d)|datum|timestamp|birthday|^(day|born|dob|month|week)$|ed[ _](at|on)$"
)


def names_dates(name: str) -> bool:
    return bool(_DATED.search(name))


def serial_of(numbers: NumpyArray) -> str | None:
    """What the numbers count, if they may all be dates."""
    known = numbers[~np.isnan(numbers)]
    fitting = (name for name, (low, high, _, _) in SERIALS.items() if low <= np.median(known) < high)
    return next(fitting, None) if len(known) and known.min() >= 0 else None


def from_serials(numbers: NumpyArray, serial: str) -> NumpyArray:
    _, _, seconds, zero = SERIALS[serial]
    digits = 0 if seconds == DAY else 3  # a fraction of a day is never exact
    return np.asarray(((numbers - zero) * seconds).round(digits))


def has_short_year(word: str) -> bool:
    return not re.search(r"\d{4}", word.partition(":")[0])


def years_of(seconds: NumpyArray) -> NumpyArray:
    return np.asarray(seconds.astype("datetime64[s]").astype("datetime64[Y]").astype(int) + 1970)


def century_of(years: NumpyArray, short: NumpyArray, name: str) -> int | None:
    """The first of the hundred years that suit a column, or None. Its `short` years were read as 1969 to 2068."""
    if 2 * short.sum() <= len(years):
        years = years[~short]
        years = years[np.abs(years - np.sort(years)[len(years) // 2]) < 50]
    elif (years := np.unique(years[short]))[-1] > RECENT:
        # On a dial of a hundred years, the column begins after the longest stretch that has none of its dates.
        unused = np.diff(years, prepend=years[-1] - 100)
        if unused.max() < 5:
            return None
        years = np.where(years < years[unused.argmax()], years + 100, years)
        if years.max() > RECENT if _BIRTHS.search(name) else (years.min() + years.max()) / 2 >= RECENT + 10:
            years = years - 100
    first, last = int(years.min()), int(years.max())
    return max(min(max((first + last) // 2 - 50, RECENT - 99), first), last - 99)


def in_century(seconds: NumpyArray, century: int) -> NumpyArray:
    """The same days and times, in the hundred years from `century` on."""
    months = seconds.astype("datetime64[s]").astype("datetime64[M]")
    moved = months - 1200 * ((years_of(seconds) - century) // 100)
    return np.asarray(seconds + (moved.astype("datetime64[s]") - months.astype("datetime64[s]")).astype(np.float64))
