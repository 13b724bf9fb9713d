"""Quantities that are written as more than a plain number or date: months, times, durations, units and lists."""

import calendar
import math
import re
from collections import Counter
from collections.abc import Callable
from datetime import UTC, date, datetime

from paceline_trainers.data.moments import DAY

CLOCK, DURATION = "clock", "duration"
"""Both are read as seconds. Any other notation is the name of a unit."""
MANY_UNITS = 10

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), start=1) for length in (3, 4, 9)}
_YEAR = r"(?P<year>[12]\d{3})"
_PERIODS = [
    re.compile(pattern)
    for pattern in (
        rf"{_YEAR}(?:[-/]|[- ]?m)(?P<month>\d\d?)",
        rf"(?P<month>\d\d?)[-/]{_YEAR}",
        rf"{_YEAR}[-/ ](?P<name>[a-z]{{3,9}})\.?",
        r"(?P<name>[a-z]{3,9})\.?,?[-/ ]'?(?P<year>[12]\d{3}|\d\d)",
        rf"{_YEAR}[-/ ]?q(?P<quarter>[1-4])",
        rf"q(?P<quarter>[1-4])[-/ ]?{_YEAR}",
        rf"{_YEAR}[-/ ]?w(?P<week>\d\d?)",
    )
]
_CLOCK = re.compile(r"(\d\d?)(?::(\d\d)(?::(\d\d(?:\.\d+)?))?|\.(\d\d)\.(\d\d)|(?=\s?[ap]))\s?(?:([ap])\.?m\.?)?")
_SPAN = re.compile(r"(?:(-?\d{1,9}) days?,? ?)?(?:([-+]?)(\d{1,9}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?)?")
_AMOUNT = r"(?:(\d{1,12}(?:\.\d+)?) ?(?:%s),? ?)?"
_WORDED = re.compile(
    "p?"
    + _AMOUNT % "days?|d"
    + "t?"
    + "".join(_AMOUNT % units for units in ("hours?|hrs?|h", "minutes?|mins?|m", "seconds?|secs?|s"))
)
_CURRENCIES = r"usd|eur|gbp|chf|jpy|cny|inr|cad|aud|brl|sek|nok|dkk|pln|rs\.?|kr\.?|r\$|us\$"
DIGITS = "[-+\u2212]?(?:\\d[\\d.,' \u00a0\u202f]*\\d|\\d|\\.\\d+)"
"""The number within a measure, for Python and for DuckDB."""
_MEASURE = re.compile(
    rf"(?:({_CURRENCIES})\s?|[$€£¥₹])?{DIGITS}\s?((?:[^\W\d_]|[°/€$£])[\w°/^. ]{{0,14}})?", re.IGNORECASE
)
_SIGN = re.compile("[$€£¥₹%]")
_LIST = re.compile(r"\[([^\[\]]*)\]")


def period(word: str) -> float:
    """The start of a month, a quarter or an ISO week, in seconds since 1970. Like the others, NaN if it is none."""
    if not (found := next(filter(None, (pattern.fullmatch(word.lower()) for pattern in _PERIODS)), None)):
        return math.nan
    parts, year = found.groupdict(), int(found["year"])
    year += 0 if year > 99 else 2000 if year < 69 else 1900
    try:
        if "week" in parts:
            return calendar.timegm(date.fromisocalendar(year, int(parts["week"]), 1).timetuple())
        month = 3 * int(parts["quarter"]) - 2 if "quarter" in parts else parts.get("month") or _MONTHS[parts["name"]]
        return datetime(year, int(month), 1, tzinfo=UTC).timestamp()
    except (KeyError, ValueError):
        return math.nan


def clock(word: str) -> float:
    if not (found := _CLOCK.fullmatch(word.lower())):
        return math.nan
    hours, minutes, seconds = int(found[1]), int(found[2] or found[4] or 0), float(found[3] or found[5] or 0)
    if found[6] and 1 <= hours <= 12:
        hours = hours % 12 + 12 * (found[6] == "p")
    elif found[6]:
        return math.nan
    total = hours * 3600 + minutes * 60 + seconds
    return total if max(minutes, seconds) < 60 and total <= DAY else math.nan


def duration(word: str) -> float:
    """As pandas, Python, SQL and ISO 8601 write one, or as in `1h 30m`."""
    if (found := _SPAN.fullmatch(word)) and any(found.groups()):
        days, sign, hours, minutes, seconds = found.groups("0")
        return int(days) * DAY + (-1 if sign == "-" else 1) * (int(hours) * 3600 + int(minutes) * 60 + float(seconds))
    if (found := _WORDED.fullmatch(word.lower())) and any(found.groups()):
        return sum(float(amount) * size for amount, size in zip(found.groups("0"), (DAY, 3600, 60, 1), strict=True))
    return math.nan


READINGS: dict[str, Callable[[str], float]] = {"date": period, CLOCK: clock, DURATION: duration}


def unit_of(word: str) -> str | None:
    """The unit of a measure such as `120 m2`, empty for a bare number, and None for any other text."""
    return (found[1] or found[2] or "") if (found := _MEASURE.fullmatch(word)) else None


def sign_of(word: str) -> str:
    """A number's currency sign or per cent sign, or else nothing."""
    return found[0] if (found := _SIGN.search(word)) else ""


def measured_in(word: str) -> str | None:
    """As `unit_of`, but in one spelling, and with a sign as a unit."""
    return None if (unit := unit_of(word.removesuffix("%"))) is None else same_unit(unit) or sign_of(word)


def in_several_units(words: list[str]) -> bool:
    """Whether nearly all are numbers in a few units. The streets of addresses are too many to be taken for units."""
    units = Counter(unit for unit in map(measured_in, words) if unit is not None)
    return len(units) > 1 and sum(count for _, count in units.most_common(MANY_UNITS)) >= 0.9 * len(words)


def same_unit(unit: str) -> str:
    """What is the same in `m²` and `M2`, and in `year` and `years`."""
    unit = unit.casefold().translate(str.maketrans("²³", "23", " .^"))
    return unit.removesuffix("s") if len(unit) > 2 else unit


def numbers_in(word: str) -> list[float] | None:
    """Of a list as Python, NumPy or DuckDB writes it."""
    if not (found := _LIST.fullmatch(word)):
        return None
    try:
        numbers = [float(each) for each in re.sub(r"NULL|None|null", "nan", found[1]).replace(",", " ").split()]
    except ValueError:
        return None
    return None if math.inf in numbers or -math.inf in numbers else numbers


def describe(notation: str | None) -> str:
    return {None: "plain numbers", CLOCK: "times of day", DURATION: "durations"}.get(notation, f"numbers in {notation}")


def write(value: float, notation: str) -> str:
    """A number as a cell of a column in this notation. A gap is empty."""
    if math.isnan(value):
        return ""
    if notation not in (CLOCK, DURATION):
        return f"{value:.15g} {notation}"
    minutes, seconds = divmod(round(abs(value)), 60)
    return f"{'-' * (value < 0)}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"
