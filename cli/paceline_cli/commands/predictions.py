"""The rows of a prediction job."""

from pathlib import Path
from typing import Annotated

import typer

import paceline
from paceline_cli.commands.client import JobId
from paceline_cli.display import AsJson, Force, print_json, print_table, say

SHOWN_COLUMNS = 10


def predictions(
    job_id: JobId,
    out: Annotated[Path | None, typer.Option(help="Write all the rows to this CSV file.")] = None,
    limit: Annotated[int, typer.Option("--number", "-n", help="How many rows to show.")] = 10,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Show a prediction job's first rows, or fetch them all as one CSV file."""
    client = paceline.Client()
    if out:
        client.download_predictions(job_id, out, force)
        say(f"Wrote {out}.")
        return
    found = client.predictions(job_id, limit)
    if as_json:
        print_json(found)
        return
    print_table(columns := found["columns"][:SHOWN_COLUMNS], [row[:SHOWN_COLUMNS] for row in found["rows"]])
    shown = f"{len(found['rows']):,} of {found['row_count']:,} rows"
    say(f"These are {shown}, and {len(columns):,} of {found['column_count']:,} columns. --out FILE fetches them all.")
