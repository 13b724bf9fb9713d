"""The commands that use a downloaded checkpoint, with no service."""

from pathlib import Path
from typing import Annotated

import typer

from paceline.errors import PacelineError
from paceline.formats.spreadsheet import write_csv
from paceline_cli.display import say


def predict(
    checkpoint: Annotated[Path, typer.Argument(metavar="DIR", help="A downloaded checkpoint.")],
    data: Annotated[str, typer.Argument(metavar="INPUT", help="A file, a folder, or a builtin: dataset.")],
    out: Annotated[Path, typer.Option(help="The CSV file to write.")],
) -> None:
    """Write a prediction for each input row, in order, in your own labels or units."""
    from paceline_trainers import load

    if out.exists() and Path(data).exists() and out.samefile(data):
        raise PacelineError(f"--out would overwrite the input, {data}")
    predictions = load(checkpoint).predict_dataset(data)
    rows = predictions.reshape(len(predictions), -1)
    header = ["prediction"] if rows.shape[1] == 1 else [f"prediction_{index}" for index in range(rows.shape[1])]
    out.parent.mkdir(parents=True, exist_ok=True)
    with out.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, [header, *rows.tolist()])
    say(f"Wrote {len(rows):,} predictions to {out}.")
