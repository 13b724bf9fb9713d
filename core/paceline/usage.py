"""What a report of device-hours is asked for, as people type it, and its CSV."""

import io
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Any

from paceline.errors import PacelineError
from paceline.formats.tables.spreadsheet import write_csv

Moment = str | date
"""A `datetime` is a `date` too."""

_UNITS = {"h": "hours", "d": "days", "w": "weeks"}
_AGO = re.compile(r"(\d{1,4}) ?(h|hours?|d|days?|w|weeks?)(?: ago)?")
_MONTHS = ("%m", "%b", "%B")
_SPELLINGS = {
    "day": [each.format(month) for each in ("%Y {} %d", "%d {} %Y", "{} %d %Y") for month in _MONTHS],
    "month": [each.format(month) for each in ("%Y {}", "{} %Y") for month in _MONTHS],
    "year": ["%Y"],
}


class PeriodError(PacelineError):
    def __init__(self, field: str, fault: str) -> None:
        super().__init__(f"{field}: {fault}")
        self.field, self.fault = field, fault


def columns(by: Iterable[str]) -> list[str]:
    """Each of `by` may have several names, with commas."""
    return list(dict.fromkeys(" ".join(by).lower().replace(",", " ").split())) or ["user"]


def usage_csv(names: Sequence[str], items: Iterable[Mapping[str, Any]]) -> str:
    rows = ([*map(item.get, names), f"{item['device_seconds'] / 3600:.6f}", item["jobs"]] for item in items)
    write_csv(text := io.StringIO(), [[*names, "device_hours", "jobs"], *rows])
    return text.getvalue()


def period(
    since: Moment | None, until: Moment | None, zone: tzinfo | None = None
) -> tuple[datetime | None, datetime | None]:
    """From the start of `since` to the end of `until`. What names no zone is in `zone`, or else in this machine's."""
    start = _span("since", since, zone)[0] if since else None
    end = _span("until", until, zone)[1] if until else None
    if start and end and end < start:
        raise PeriodError("until", f'"{until}" is before the start of the period, "{since}"')
    return start, end


def _span(field: str, moment: Moment, zone: tzinfo | None) -> list[datetime]:
    text = moment.strip() if isinstance(moment, str) else moment.isoformat()
    try:
        found = [
            [each.replace(tzinfo=each.tzinfo or zone).astimezone(UTC) for each in ends]
            for ends in _readings(text, datetime.now(zone))
        ]
    except (OverflowError, ValueError):  # the year 1 or 9999
        found = []
    if len(found) > 1:
        raise PeriodError(field, f'"{text}" may have the day or the month first; write it as in 2026-03-31')
    if not found:
        examples = "2026-03-31, 31 March 2026, 2026-03, 2026-03-31T14:00, yesterday or 7d"
        raise PeriodError(field, f'"{text}" is no date; write one such as {examples}')
    return found[0]


def _readings(text: str, now: datetime) -> set[tuple[datetime, datetime]]:
    """The start and the end of each thing that it may mean."""
    words = re.sub(r"[\s,./-]+", " ", text.lower())
    days = {"today": f"{now:%Y %m %d}", "yesterday": f"{now - timedelta(1):%Y %m %d}"}
    months = {"this month": f"{now:%Y %m}", "last month": f"{now - timedelta(now.day):%Y %m}"}
    words = (days | months).get(words, words)
    if ago := _AGO.fullmatch("0d" if words == "now" else text.lower()):
        then = now.astimezone(UTC) - timedelta(**{_UNITS[ago[2][0]]: int(ago[1])})
        return {(then, then)}
    if re.fullmatch(r"\d{8}", words):
        words = f"{words[:4]} {words[4:6]} {words[6:]}"
    found = set()
    for unit, spellings in _SPELLINGS.items():
        for spelling in spellings:
            with suppress(ValueError):
                found.add((start := datetime.strptime(words, spelling), _next(unit, start)))
    if ":" in text:
        with suppress(ValueError):
            found.add((instant := datetime.fromisoformat(text.upper().replace("/", "-")), instant))
    return found


def _next(unit: str, start: datetime) -> datetime:
    if unit == "day":
        return start + timedelta(1)
    return (start + timedelta(31 if unit == "month" else 366)).replace(day=1)
