"""A chain: a file of several specs, in which each one's name stands for the id that it will get."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any

from paceline.errors import nearest, unknown
from paceline.spec.labels import LABELS
from paceline.spec.parents import Parent
from paceline.spec.problems import SpecError
from paceline.spec.training.pretrained import BASE_FIELD

MAX_JOBS = 250
"""They are stored in one transaction."""

Document = dict[str, Any]

_NAME = re.compile(r"\w[\w-]{0,99}")
_DATA = r"data\.(train|validation|test)|predict\.data|inputs\.[\w-]+"
_JOB_FIELD = re.compile(rf"after|warm_start|(warm_start|predict|{_DATA})\.job")
_SHARED_FIELD = re.compile(rf"data|{_DATA}|{re.escape(BASE_FIELD)}")
"""These may also name a dataset, a file or a hub's model."""


def is_chain(document: object) -> bool:
    return isinstance(document, Mapping) and "jobs" in document


def members(document: Mapping[str, Any]) -> dict[str, Document]:
    """Its specs in the file's order, each with its name, and with the labels that are given for all."""
    if strays := [key for key in document if key not in {"jobs", *LABELS}]:
        where = f"give it in one of the jobs, as jobs.NAME.{strays[0]}"
        raise SpecError(
            {str(strays[0]): f"cannot stand beside `jobs`, as only {', '.join(sorted(LABELS))} do; {where}"}
        )
    if not (isinstance(jobs := document["jobs"], Mapping) and jobs):
        raise SpecError({"jobs": "must be a mapping from names to specs"})
    if len(jobs) > MAX_JOBS:
        raise SpecError({"jobs": f"may have {MAX_JOBS} specs; submit the others later, naming these by their ids"})
    for name, spec in jobs.items():
        if not (isinstance(name, str) and _NAME.fullmatch(name)) or Parent.parse(name):
            raise SpecError({f"jobs.{name}"[:200]: "must be a name of up to 100 letters, digits, _ and -, and no id"})
        if not isinstance(spec, Mapping) or is_chain(spec):
            raise SpecError({f"jobs.{name}": "must be the spec of one job, or of a sweep"})
    shared = {key: document[key] for key in LABELS & document.keys()}
    return {name: {"name": name, **shared, **spec} for name, spec in jobs.items()}


def linked(specs: Mapping[str, Document], ids: Mapping[str, str]) -> dict[str, Document]:
    """With these ids in place of the names, and each spec after its parents."""
    parents: dict[str, dict[str, str]] = {name: {} for name in specs}

    def link(own: str, field: str, text: str) -> str:
        name, at, checkpoint = text.strip().partition("@")
        is_job = bool(_JOB_FIELD.fullmatch(field))
        if name in specs and (is_job or name != own):
            parents[own][name] = field
            return ids[name] + at + checkpoint
        if is_job and not Parent.parse(text.strip()):
            raise SpecError({f"jobs.{own}.{field}": f"the file has {unknown('job', text, specs)}"})
        # Any other field's misspelling is refused as a dataset's, but the hub is asked only when the job starts.
        if field == BASE_FIELD and _NAME.fullmatch(text) and (likely := nearest(text, specs.keys() - {own})):
            hint = f'did you mean "{likely}"? For a model on the hub, write OWNER/NAME'
            raise SpecError({f"jobs.{own}.{field}": f'the file has no job "{text}"; {hint}'})
        return text

    found = {name: _changed(spec, "", partial(link, name)) for name, spec in specs.items()}
    try:
        return {name: found[name] for name in TopologicalSorter(parents).static_order()}
    except CycleError as error:
        cycle = error.args[1][::-1]
        field = f"jobs.{cycle[0]}.{parents[cycle[0]][cycle[1]]}"
        raise SpecError({field: f"makes a cycle, in which each waits for the next: {', '.join(cycle)}"}) from None


def with_names(spec: Document, ids: Mapping[str, str]) -> Document:
    """The way back from `linked`, for one spec."""
    return dict(_changed(spec, "", lambda _, text: named(text, ids)))


@contextmanager
def blaming(name: str, ids: Mapping[str, str]) -> Iterator[None]:
    """What is wrong with one spec is said of the file, in which no job has an id yet."""
    try:
        yield
    except SpecError as error:
        problems = {f"jobs.{name}.{field}".rstrip("."): named(text, ids) for field, text in error.problems.items()}
        raise SpecError(problems) from None


def named(text: str, ids: Mapping[str, str]) -> str:
    names = {each: name for name, each in ids.items()}
    return re.sub(r"(job|sweep)-[0-9a-f]{12}", lambda found: names.get(found[0], found[0]), text)


def _changed(node: Any, path: str, change: Callable[[str, str], str]) -> Any:
    """`change` gets each text that may name a job, with its field. A sweep may list several for one field."""
    if isinstance(node, Mapping):
        return {key: _changed(each, f"{path}.{key}".lstrip("."), change) for key, each in node.items()}
    field = path.removeprefix("sweep.parameters.")
    if isinstance(node, list | tuple) and (field != path or field == "after"):
        return [_changed(each, path, change) for each in node]
    is_named = isinstance(node, str) and (_JOB_FIELD.fullmatch(field) or _SHARED_FIELD.fullmatch(field))
    return change(field, node) if is_named else node
