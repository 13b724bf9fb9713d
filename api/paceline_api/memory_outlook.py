"""What `check` says of a job's memory: the estimate, whether it fits, and the cheapest change that would."""

import math
from dataclasses import replace

from pydantic import BaseModel, Field

from paceline.formats.architecture import Architecture
from paceline.spec import JobSpec
from paceline.spec.resources import shown_bytes
from paceline.spec.training.estimate import Remedy, cheapest_remedy, estimate, least_bytes, settled
from paceline.spec.training.memory import MemoryUse
from paceline_control.scheduler.fleet import Fleet
from paceline_control.store.database import Database
from paceline_control.store.models import Job
from paceline_control.store.queue.lifecycle import set_spec


class MemoryOutlook(BaseModel):
    accelerator: str
    bytes: int = Field(description="The estimate for each device, if every row has the greatest length.")
    parts: dict[str, int] = Field(description="Its weights, gradients, optimizer, activations and runtime.")
    capacity: int | None = Field(description="Of each of the largest devices that the job could get.")
    fits: bool | None = Field(description="Null if no worker or pool tells how large those are.")
    changes: dict[str, bool | int] | None = Field(description="If it does not fit, the cheapest that do, by path.")
    summary: str
    advice: str | None


def outlook(database: Database, spec: JobSpec, model: Architecture) -> MemoryOutlook:
    set_spec(job := Job(project=spec.project), spec)
    with database.read() as session:
        rooms = Fleet(session).rooms(job)
    kind, devices = spec.resources.accelerator, spec.resources.devices
    if kind == "auto":
        kind = "cpu" if rooms["cpu"].sizes(1) and not rooms["cuda"].sizes(1) else "cuda"
    each_of = rooms[kind].each_of
    # An elastic job makes do with the devices that there are.
    ranks = next((count for count in range(devices, spec.resources.fewest - 1, -1) if each_of(count)), devices)
    use, room = settled(spec.memory_use(), model, kind), each_of(ranks)
    found, capacity = estimate(use, model, kind, ranks), int(room) if 0 < room < math.inf else None
    fits = found.total <= capacity if capacity else None
    remedy, advice = None, None
    if fits is False:
        use = replace(use, devices=ranks)
        remedy = cheapest_remedy(use, model, kind, each_of)
        advice = _advice(use, model, kind, room, remedy)
    device = "GPU" if kind == "cuda" else "CPU device"
    where = f"on each of {ranks} {device}s" if ranks > 1 else f"on one {device}"
    rows = f", for rows of {use.max_tokens:,} tokens" * bool(model.vocabulary)
    beside = f" The most that it could get is {shown_bytes(capacity)}." if capacity else ""
    return MemoryOutlook(
        accelerator=kind,
        bytes=found.total,
        parts=found._asdict(),
        capacity=capacity,
        fits=fits,
        changes=remedy.changes if remedy else None,
        summary=f"It needs an estimated {shown_bytes(found.total)} {where}{rows}.{beside}",
        advice=advice,
    )


def _advice(use: MemoryUse, model: Architecture, kind: str, room: float, remedy: Remedy | None) -> str:
    if is_hopeless := least_bytes(use, model, kind, use.devices) > room:
        said = ["It does not fit."]
    else:
        said = ["It may run out of memory" + ", unless its rows are shorter" * bool(model.vocabulary) + "."]
    if remedy:
        other = "" if remedy.keeps_model else " LoRA trains another model."
        said.append(f"It would take {shown_bytes(remedy.estimate.total)} with {_in_words(remedy)}.{other}")
    if not (remedy and remedy.keeps_model):
        # A CPU's devices share their worker's memory, so more of them say nothing of its size.
        larger = cheapest_remedy(use, model, kind, lambda _: room) if kind == "cuda" else None
        if larger and (larger.keeps_model or not remedy):
            said.append(f"With more such GPUs, it would fit with {_in_words(larger)}.")
        elif not remedy:
            shortens = bool(model.vocabulary) and not is_hopeless
            said.append("Choose a smaller model" + " or a lower data.max_tokens" * shortens + ".")
    return " ".join(said)


def _in_words(remedy: Remedy) -> str:
    *others, last = (f"{path}={str(value).lower()}" for path, value in remedy.changes.items())
    return f"{', '.join(others)} and {last}" if others else last
