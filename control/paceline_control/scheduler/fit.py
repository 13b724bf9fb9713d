"""What a job needs of each of its workers, what a worker offers, and the words for what is missing."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from paceline.spec.resources import shown_bytes

GPU_MEMORY_SLACK = 0.03
"""CUDA reports a little less than is on the box: 23.6 GB for an L4 of 24 GB."""


class OnDevices(NamedTuple):
    """The estimated bytes on each of so many devices: whatever the job's rows, and with the longest."""

    devices: int
    least: int
    most: int


class Estimated(NamedTuple):
    """A job's estimate for so many devices, and the memory that it asks of each kind."""

    total: int
    devices: int
    cuda: int = 0
    cpu: int = 0


class Needs(NamedTuple):
    """A number is 0 where the job names none."""

    require: tuple[tuple[str, tuple[str, ...]], ...] = ()
    gpu_memory: int = 0
    memory: int = 0
    cpus: int = 0
    disk: int = 0
    max_workers: int = 0
    own_code: bool = False
    image: bool = False
    project: str | None = None
    unfit: frozenset[str] = frozenset()
    """The names of workers that have turned it down."""
    estimates: tuple[tuple[str, tuple[OnDevices, ...]], ...] = ()
    """By the kind of device. Before a job is planned, `sizing` replaces them with `estimated`."""
    estimated: Estimated | None = None


@dataclass(frozen=True)
class Offer:
    """A worker, or one that a pool would start. A number that is not known is None, and rules no job out."""

    name: str = ""
    devices: int = 1
    labels: Mapping[str, str] = field(default_factory=dict)
    gpu_memory: int | None = None
    memory: int | None = None
    cpus: int | None = None
    disk: int | None = None
    runs_own_code: bool = True
    sandbox_fault: str | None = None
    runs_images: bool = True
    projects: Collection[str] | None = None

    @property
    def site(self) -> str | None:
        return self.labels.get("site", "").casefold() or None


ANY = Needs()
AMOUNTS = {"gpu_memory": "{} of memory on a GPU", "memory": "{} of memory", "cpus": "{} cores", "disk": "{} of disk"}
"""The fields in which an `Offer` must have at least what `Needs` has."""


def memory_of_a_device(gpu_memory: int | None, memory: int | None, offered: int, wanted: int) -> float:
    """On a CPU, the job's ranks share their worker's memory."""
    if gpu_memory != 0:
        return gpu_memory or math.inf
    return memory // min(offered, wanted) if memory else math.inf


def _device_memory(offer: Offer, estimated: Estimated) -> float:
    return memory_of_a_device(offer.gpu_memory, offer.memory, offer.devices, estimated.devices)


def suits(offer: Offer, needs: Needs) -> bool:
    return next(_lacks(offer, needs), None) is None


def _lacks(offer: Offer, needs: Needs) -> Iterator[tuple[str, str]]:
    """The fields of `needs` that are not met; for `require`, each with its label."""
    if offer.projects is not None and needs.project not in offer.projects:
        yield "project", ""
    for label, values in needs.require:
        if label not in offer.labels or not _is_one_of(label, offer.labels[label], values):
            yield "require", label
    for name in AMOUNTS:
        asked, has = getattr(needs, name), getattr(offer, name)
        if asked and has is not None and has < asked * (1 - GPU_MEMORY_SLACK * (name == "gpu_memory")):
            yield name, ""
    if (own := needs.estimated) and _device_memory(offer, own) < (own.cuda if offer.gpu_memory else own.cpu):
        yield "estimated", ""
    if needs.own_code and not offer.runs_own_code:
        yield "own_code", ""
    if needs.image and not offer.runs_images:
        yield "image", ""
    if offer.name in needs.unfit:
        yield "unfit", ""


@lru_cache(maxsize=4096)
def _is_one_of(label: str, value: str, wanted: tuple[str, ...]) -> bool:
    """A GPU goes by whole words of its name, so A100 is an NVIDIA A100-SXM4-80GB, and A10 is not."""
    if label != "gpu":
        return value.casefold() in map(str.casefold, wanted)
    words = _words(value)
    known = {*words, *map(str.__add__, words, words[1:])}  # RTX4090 is an RTX 4090
    return any((asked := _words(each)) and (known.issuperset(asked) or "".join(asked) in known) for each in wanted)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def what_is_missing(offers: Sequence[Offer], needs: Needs) -> str:
    """For a job that none of the offers suits. It names what all of them lack, or else what none has together."""
    lacks = [list(_lacks(offer, needs)) for offer in offers]
    if of_all := [each for each in lacks[0] if all(each in others for others in lacks)]:
        return " or ".join(_wording(*each, needs) + _detail(each[0], offers, needs) for each in of_all)
    of_any = dict.fromkeys(each for others in lacks for each in others)
    return f"{' and '.join(_wording(*each, needs) for each in of_any)} together"


def _wording(name: str, label: str, needs: Needs) -> str:
    if name in AMOUNTS:
        return AMOUNTS[name].format(_amount(name, getattr(needs, name)))
    if name == "estimated" and needs.estimated:
        return f"the {shown_bytes(needs.estimated.total)} that it is estimated to need on each device"
    if name == "require":
        return f"the label {label}={'|'.join(dict(needs.require)[label])}"
    if name == "project":
        return f"a token for {f'the project {needs.project}' if needs.project else 'jobs with no project'}"
    if name == "image":
        return "the means to run an image (`paceline doctor` on a worker says what it lacks)"
    return "the means to run a user's own code" if name == "own_code" else "the room or the folder for its data"


def _detail(name: str, offers: Sequence[Offer], needs: Needs) -> str:
    if name == "own_code" and (faulty := next((offer for offer in offers if offer.sandbox_fault), None)):
        return f' (on "{faulty.name}", {faulty.sandbox_fault})'
    if name == "estimated" and needs.estimated:
        gpus = [offer for offer in offers if offer.gpu_memory]
        largest = shown_bytes(int(max(_device_memory(offer, needs.estimated) for offer in gpus or offers)))
        return f" (the most is {largest}, and resources.{'gpu_' * bool(gpus)}memory overrides the estimate)"
    most = max(getattr(offer, name) for offer in offers) if name in AMOUNTS else 0
    return f" (the most is {_amount(name, most)})" if most else ""


def _amount(name: str, value: int) -> str:
    return str(value) if name == "cpus" else shown_bytes(value)
