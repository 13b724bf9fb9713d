"""The commands that use a checkpoint on this machine."""

import atexit
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import paceline
from paceline.errors import PacelineError
from paceline.formats.tables.spreadsheet import write_columns
from paceline.names import Precision, SearchKind
from paceline_cli.display import Force, TransferLine, say

if TYPE_CHECKING:
    from paceline_trainers import Model

Checkpoint = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A downloaded checkpoint or its tar, a job's id, or model:NAME@ALIAS.")
]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the code that the checkpoint carries or names.")]


def _load(checkpoint: Path, trust_code: bool, **options: Any) -> "Model":
    from paceline.formats.checkpoint import MANIFEST
    from paceline.formats.files.unpacking import unpack_checkpoint
    from paceline.spec.parents import Parent
    from paceline_trainers import Model

    if not checkpoint.exists() and (named := Parent.parse(str(checkpoint))):
        atexit.register((folder := tempfile.TemporaryDirectory()).cleanup)  # a model reads its files as it needs them
        paceline.Client(progress=TransferLine()).download(named.job, checkpoint := Path(folder.name), named.checkpoint)
    with tempfile.TemporaryDirectory() as scratch, suppress(PacelineError):  # `Model` says what is missing
        _fetch_base(unpack_checkpoint(checkpoint, Path(scratch), MANIFEST) if checkpoint.is_file() else checkpoint)
    return Model(checkpoint, trust_code, **options)


def _fetch_base(checkpoint: Path) -> None:
    """A checkpoint that did not come by `paceline download` gets its base from the service, if there is one."""
    from paceline.formats.checkpoint import read_manifest
    from paceline.formats.pretrained import LINK, BaseFiles

    manifest = read_manifest(checkpoint, needed=())
    if (base := BaseFiles.of(manifest)) and base.needed and not base.find(checkpoint / LINK):
        trainer = manifest.spec["trainer"]
        with paceline.Client(patience=0) as client:
            jobs = (job for job in client.jobs(kind=trainer["kind"]) if job["spec"]["trainer"] == trainer)
            if job := next(jobs, None):
                client.download_base(job["id"], checkpoint)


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
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="For a language model: the longest completion.", show_default="256")
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N. auto is a GPU, if one has room.")] = "auto",
    precision: Annotated[
        Precision, typer.Option(case_sensitive=False, help="auto is bf16 for a large model on a GPU, and else fp32.")
    ] = "auto",
    trust_code: TrustCode = False,
    force: Force = False,
) -> None:
    """Write a prediction for each input row, in order, in your own labels or units; or its embedding, energy or action.

    A language model writes each row's greedy completion. A routing model writes the routes of each VRPLIB instance.
    """
    from paceline.formats.files.replacing import writing

    if out.exists() and Path(data).exists() and out.samefile(data):
        raise PacelineError(f"--out would overwrite the input, {data}")
    model, as_array = _load(checkpoint, trust_code, device=device, precision=precision), out.suffix.lower() == ".npy"
    if model.spec.trainer.reads == "instances" or search or samples is not None:
        for news in model.solver(search, samples, seed).write(Path(data), out, force):
            say(news)
        return
    if keep and as_array:
        raise PacelineError("--keep needs a .csv file as --out; a .npy file holds only the predictions")
    with writing(out, force):
        rows = _write_predictions(model, data, out, keep or [], max_new_tokens)
    how = "" if (model.device.type, model.precision) == ("cpu", "fp32") else f", on {model.device} in {model.precision}"
    say(f"Wrote {rows:,} predictions to {out}{how}.")


def _write_predictions(model: "Model", data: str, out: Path, keep: list[str], max_new_tokens: int | None) -> int:
    import numpy as np
    import torch

    from paceline_trainers import UnknownValuesWarning

    as_array = out.suffix.lower() == ".npy"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UnknownValuesWarning)
        try:
            if as_array:
                columns = {"": model.predict(data, max_new_tokens=max_new_tokens)}
            else:
                columns = model.report(data, keep, max_new_tokens=max_new_tokens)
        except torch.OutOfMemoryError:
            remedy = "--device cpu" if model.precision == "bf16" else "--precision bf16 or --device cpu"
            raise PacelineError(f"{model.device} ran out of memory; give {remedy}") from None
    for warning in caught:
        say(f"Warning: {warning.message}", style="yellow")
    out.parent.mkdir(parents=True, exist_ok=True)
    if as_array:
        with out.open("wb") as binary:
            np.save(binary, columns[""])
    else:
        write_columns(out, columns)
    return len(next(iter(columns.values())))


def sample(
    checkpoint: Checkpoint,
    out: Annotated[Path, typer.Option(help="The file to write: .npy, .png for images, or .csv for a table.")],
    rows: Annotated[int, typer.Option("--number", "-n", help="How many to draw.")] = 64,
    seed: Annotated[int, typer.Option(help="The same seed gives the same samples.")] = 0,
    label: Annotated[str | None, typer.Option("--class", help="The class that a conditional model is to draw.")] = None,
    trust_code: TrustCode = False,
    force: Force = False,
) -> None:
    """Draw new images or rows from a generative model."""
    from paceline.formats.files.replacing import writing
    from paceline_trainers import load

    with writing(out, force):
        load(checkpoint, trust_code=trust_code, device="cpu").sampler().write(out, rows, seed, label)
    say(f"Wrote {rows:,} samples to {out}.")


def export(
    checkpoint: Checkpoint,
    out: Annotated[Path, typer.Option(help="The .onnx file, or the folder, to write.")],
    form: Annotated[
        Literal["onnx", "huggingface", "peft"], typer.Option("--format", case_sensitive=False, help="What to write.")
    ] = "onnx",
    dtype: Annotated[str | None, typer.Option(help="bf16, fp16 or fp32.", show_default="the base model's")] = None,
    trust_code: TrustCode = False,
    force: Force = False,
) -> None:
    """Write the model as ONNX, with its scaling inside.

    A pretrained model also goes as a folder for transformers, with any LoRA merged, or as an adapter for peft.
    """
    import paceline_trainers

    out.parent.mkdir(parents=True, exist_ok=True)
    model = _load(checkpoint, trust_code, unread=form != "onnx")
    paceline_trainers.export(model, out, form, dtype=dtype, force=force)
    say(f"Wrote {out}.")
