"""Holds a dataset's headers against what a trained model takes, before a job is started to predict for it."""

import re
from collections.abc import Callable, Collection
from typing import Any

from pydantic import BaseModel

from paceline.errors import first_few, unknown
from paceline.formats.inspection import Inspection
from paceline.formats.prompts import known_columns
from paceline.formats.roles import find_inputs
from paceline.formats.tables.columns import column_finder
from paceline.formats.tables.headers import TableFormat
from paceline.spec import JobSpec, SpecError

_HELD = {"table": "a table", "code": "Python files", "model": "a model", "vrplib": "VRPLIB instances"}
NAMED = 12


class _TrainedColumn(BaseModel):
    name: str
    within: str | None = None


class TrainedOn(BaseModel):
    """As much of a manifest's description of the inputs as can be told from headers."""

    form: str = "own"
    array: str = ""
    layout: str = ""
    dtype: str = ""
    features: list[_TrainedColumn] = []
    options: TableFormat = TableFormat()
    rules: int = 1

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(each.within or each.name for each in self.features))


def is_pixels(layout: str, dtype: str) -> bool:
    """Whether a model that was trained on such arrays also takes image files."""
    return layout in ("hw", "hwc") and dtype == "uint8"


def wrong_form(name: str, form: str, trained_form: str, takes_images: bool) -> str | None:
    """What to say, if the model cannot read a dataset of this form."""
    if form == trained_form or (form == "images" and takes_images):
        return None
    trained_on = "images" if takes_images else _HELD.get(trained_form, trained_form)
    return f"{name} holds {_HELD.get(form, form)}, but training was on {trained_on}"


def check_rows(
    name: str,
    found: Inspection,
    files: Collection[str],
    keep: Collection[str],
    trained: JobSpec,
    inputs: TrainedOn,
    read_columns: Callable[[TableFormat], list[str] | None],
) -> None:
    """Raises SpecError. `read_columns` looks again, as a model's own names may show where a table's header is."""
    writes = trained.kind == "language_model"
    form, has, taken = found.form, found.columns, "table" if writes else inputs.form
    if not form or taken == "own":
        return
    if found.shards and found.shards.is_parquet and taken == "table":
        form, has = "table", [*found.shards.columns, *found.shards.images]
    if fault := wrong_form(name, form, taken, is_pixels(inputs.layout, inputs.dtype)):
        raise SpecError({"predict.data": fault})
    if form == "images":
        _check_kept(name, "field", keep, ["file", *(found.shards.columns if found.shards else [])])
    elif arrays := found.arrays:
        if inputs.array not in arrays and not find_inputs({key: each.shape for key, each in arrays.items()}):
            raise SpecError({"predict.data": f"{name} has {unknown('array', inputs.array, arrays)}"})
        _check_kept(name, "array", keep, arrays)
    elif writes:
        _check_prompts(name, has, files, keep, trained)
    elif not has or _lacking([*inputs.columns, *keep], has):
        known: dict[str, Any] = {"known": inputs.columns, "rules": inputs.rules}
        if not (has := read_columns(inputs.options.model_copy(update=known))):
            return
        if lacking := _lacking(inputs.columns, has):
            needs = f"{name} lacks {len(lacking):,} of the model's {len(inputs.columns):,} columns"
            raise SpecError({"predict.data": f"{needs}: {first_few(lacking, NAMED)}. It has {first_few(has, NAMED)}"})
        _check_kept(name, "column", keep, has)


def _check_prompts(
    name: str, has: list[str] | None, files: Collection[str], keep: Collection[str], trained: JobSpec
) -> None:
    """Only where the header is beyond doubt. Plain text has none, and a title may pass for that of one column."""
    endings = r"(?i)\.(jsonl?|ndjson|parquet)" + r"|\.[ct]sv" * (len(has or ()) > 1)
    if not has or trained.data.columns or not all(re.search(endings, each) for each in files):
        return
    answers = {"completion", *trained.data.targets}
    prompts = [each for each in dict.fromkeys(known_columns(trained.data, to_train=False)) if each not in answers]
    if _lacking(prompts, has) == prompts:
        fault = f"{name} has no prompts, which the model reads from one of {', '.join(prompts)}"
        raise SpecError({"predict.data": f"{fault}. It has {first_few(has, NAMED)}"})
    _check_kept(name, "column", keep, has)


def _lacking(wanted: Collection[str], has: Collection[str]) -> list[str]:
    find = column_finder(has)
    return [each for each in wanted if not find(each)]


def _check_kept(name: str, what: str, keep: Collection[str], has: Collection[str]) -> None:
    for each in _lacking(keep, has)[:1]:
        raise SpecError({"predict.keep": f"{name} has {unknown(what, each, has)}"})
