"""The commands that use a downloaded checkpoint, with no service."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from paceline.errors import PacelineError
from paceline.formats.spreadsheet import write_csv
from paceline.spec.routing import SearchKind
from paceline_cli.display import say

Checkpoint = Annotated[Path, typer.Argument(metavar="DIR", help="A downloaded checkpoint.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the code that the checkpoint carries or names.")]


def predict(
    checkpoint: Checkpoint,
    data: Annotated[str, typer.Argument(metavar="INPUT", help="A file, a folder, or a builtin: dataset.")],
    out: Annotated[Path, typer.Option(help="The .csv or .npy file to write; for routing, a .sol file or a folder.")],
    search: Annotated[
        SearchKind | None, typer.Option(case_sensitive=False, help="For routing. By default, symmetries.")
    ] = None,
    samples: Annotated[int | None, typer.Option(help="For routing: keep the best of so many sampled tours.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed samples the same tours.")] = 0,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy this input column to the output. It may repeat.")
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a prediction for each input row, in order, in your own labels or units; or its embedding, energy or action.

    A routing model writes the routes of each VRPLIB instance.
    """
    import numpy as np

    from paceline_trainers import UnknownValuesWarning, load

    if out.exists() and Path(data).exists() and out.samefile(data):
        raise PacelineError(f"--out would overwrite the input, {data}")
    model, as_array = load(checkpoint, trust_code=trust_code), out.suffix.lower() == ".npy"
    if model.spec.trainer.reads == "instances" or search or samples is not None:
        for news in model.solver(search, samples, seed).write(Path(data), out):
            say(news)
        return
    if keep and as_array:
        raise PacelineError("--keep needs a .csv file as --out; a .npy file holds only the predictions")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UnknownValuesWarning)
        columns = {"": model.predict_dataset(data)} if as_array else model.report(data, keep or ())
    for warning in caught:
        say(f"Warning: {warning.message}", style="yellow")
    out.parent.mkdir(parents=True, exist_ok=True)
    if as_array:
        with out.open("wb") as binary:
            np.save(binary, columns[""])
    else:
        with out.open("w", encoding="utf-8", newline="") as file:
            write_csv(file, [list(columns)])
            write_csv(file, zip(*columns.values(), strict=True))
    say(f"Wrote {len(next(iter(columns.values()))):,} predictions to {out}.")


def sample(
    checkpoint: Checkpoint,
    out: Annotated[Path, typer.Option(help="The file to write: .npy, .png for images, or .csv for a table.")],
    rows: Annotated[int, typer.Option("--number", "-n", help="How many to draw.")] = 64,
    seed: Annotated[int, typer.Option(help="The same seed gives the same samples.")] = 0,
    label: Annotated[str | None, typer.Option("--class", help="The class that a conditional model is to draw.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """Draw new images or rows from a generative model."""
    from paceline_trainers import load

    load(checkpoint, trust_code=trust_code).sampler().write(out, rows, seed, label)
    say(f"Wrote {rows:,} samples to {out}.")


def export(
    checkpoint: Checkpoint,
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    trust_code: TrustCode = False,
) -> None:
    """Write the model as ONNX, with its scaling inside."""
    import paceline_trainers

    out.parent.mkdir(parents=True, exist_ok=True)
    paceline_trainers.export(paceline_trainers.load(checkpoint, trust_code=trust_code), out)
    say(f"Wrote {out}.")
