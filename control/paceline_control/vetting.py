"""What the control plane checks of a worker's words, before any of them is stored."""

import re
from collections.abc import Collection, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from paceline.errors import NotFoundError, PacelineError
from paceline.formats.checkpoint import MAX_FILES, FileName
from paceline.formats.files.code_folder import Sha256
from paceline.formats.pretrained import used_files
from paceline.plane.records import DecisionsReport, Meeting, Pinned, Record, Step, StoredShard, Values
from paceline.spec import WorkloadSpec
from paceline.spec.decisions import Decisions, decided_between
from paceline.spec.training.pretrained import PretrainedSpec

MAX_RECORDS = 10_000
MAX_NOTE_BYTES = 1 << 20
"""Of a rendezvous, or of the versions of a job's packages."""
_COMMIT = re.compile(r"[0-9a-f]{40}")
_IN_A_SAVE = re.compile(r"jobs/[\w-]+/attempt-\d+/[\w-]+(/(?!\.{1,2}(/|$))[^/]{1,800}){1,400}")
"""Garbage is collected by saves, so a key must lie within one. The store checks that it is the job's."""


def with_decisions_checked(spec: WorkloadSpec, batch: Sequence[Record]) -> list[Record]:
    """They go on as the spec's schema writes them. Raises SpecError for one that a job may not make."""
    checked = list(batch)
    for place, record in enumerate(batch):
        if isinstance(record, DecisionsReport):
            before, spec = spec, spec.given_decisions(record.decided)
            checked[place] = DecisionsReport(decided=_with_reasons(before, spec, record.decided))
    return checked


def _with_reasons(before: WorkloadSpec, after: WorkloadSpec, sent: Decisions) -> Decisions:
    decided = decided_between(before, after, "follows from its other decisions")
    for path, decision in decided.items():
        reasons = [each.reason for other, each in sent.items() if f"{path}.".startswith(f"{other}.")]
        decision.reason = reasons[-1] if reasons else decision.reason
    return decided


def hub_model(spec: WorkloadSpec, repository: str) -> PretrainedSpec:
    """The job's base model, which must be of that repository."""
    if not (network := spec.base_model()) or network.is_uploaded or network.parent or network.repository != repository:
        raise NotFoundError("that is not the job's base model")
    return network


def check_commit(network: PretrainedSpec, name: str, files: Collection[str]) -> None:
    commit = name.partition("@")[2]
    if not _COMMIT.fullmatch(commit) or (_COMMIT.fullmatch(network.revision or "") and commit != network.revision):
        raise NotFoundError("that is not the commit of the job's base model")
    if files and sorted(files) != used_files(name, files):
        raise PacelineError(f"{name} comes with files that no model has")


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    size: Step
    sha256: Sha256
    key: str
    offset: Step = 0
    pack: Step = 0
    private: bool | str = False


class _ShardFields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    files: dict[FileName, _File] = Field(max_length=2 * MAX_FILES)
    step: Step
    epoch: Step | None
    seconds: Annotated[float, Field(allow_inf_nan=False)]
    improved: bool
    metrics: Values
    details: dict[str, Any]
    untouched: list[str]


class _Pins(BaseModel):
    packages: list[str]


def check_shapes(batch: Sequence[Record]) -> None:
    """What a token's worker reports is later shown to users, and laid out on other workers' disks."""
    if len(batch) > MAX_RECORDS:
        raise PacelineError(f"a batch may have up to {MAX_RECORDS:,} records")
    for record in batch:
        try:
            if isinstance(record, StoredShard):
                files = _ShardFields.model_validate(record.fields).files
                if not all(_IN_A_SAVE.fullmatch(each.key) for each in files.values()):
                    raise PacelineError("a checkpoint lists an object that is not its job's")
            elif isinstance(record, Pinned):
                _Pins.model_validate(record.pins)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))[:200]
            raise PacelineError(f"a worker's {record.type} record is refused: {where}: {first['msg']}") from None
        if isinstance(record, Meeting | Pinned) and len(record.model_dump_json()) > MAX_NOTE_BYTES:
            raise PacelineError(f"a worker's {record.type} record may have up to {MAX_NOTE_BYTES:,} bytes")
