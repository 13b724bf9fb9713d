"""Device-hours by user and project."""

from datetime import datetime
from typing import Annotated

import typer

import paceline
from paceline.usage import columns, period, usage_csv
from paceline_cli.display import AsJson, print_json, print_table, say

By = Annotated[list[str] | None, typer.Option(metavar="COLUMNS", help="Any of user, project and device, with commas.")]
Since = Annotated[
    str | None, typer.Option(metavar="DATE", help="Such as 2026-03-01, 2026-03 or 7d, in this machine's time zone.")
]
Until = Annotated[str | None, typer.Option(metavar="DATE", help="A day or a month counts to its end.")]


def usage(
    by: By = None,
    since: Since = None,
    until: Until = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show device-hours: your own and your projects' or, for the administrator, everyone's."""
    start, end = period(since, until)
    names = columns(by or [])
    found = paceline.Client().usage(names, start, end)
    say(f"From {_local(start) or 'the first job'} to {_local(end) or 'now'}.")
    if as_json:
        print_json(found)
    elif as_csv:
        print(usage_csv(names, found), end="")
    else:
        rows = [
            (*(row[name] or "(none)" for name in names), _hours(row["device_seconds"]), row["jobs"]) for row in found
        ]
        total = ("total", *[""] * (len(names) - 1), _hours(sum(row["device_seconds"] for row in found)), "")
        print_table((*names, "device-hours", "jobs"), [*rows, total])


def _local(moment: datetime | None) -> str | None:
    return f"{moment.astimezone():%Y-%m-%d %H:%M %Z}" if moment else None


def _hours(seconds: float) -> str:
    return "< 0.01" if 0 < seconds < 18 else f"{seconds / 3600:,.2f}"
