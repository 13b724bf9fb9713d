"""How a job reads each of its datasets, and what that takes of a worker's disk. No worker has a say in either."""

import math
import re
from collections.abc import Iterator, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.formats.files.zipped import is_lone_zip
from paceline.formats.inspection import Inspection
from paceline.formats.limits import AUTO_STREAM_BYTES, SCORED_STREAM_BYTES, image_sample_bytes
from paceline.formats.roles import check_dataset
from paceline.formats.tables.opening import MAX_TABLE_FILES
from paceline.plane.room import needs_of
from paceline.spec import JobSpec, PredictSpec, ScriptSpec, SpecError, WorkloadSpec
from paceline.spec.data import ROLES
from paceline.spec.decisions import Decision, Decisions
from paceline.spec.image import FORMS, IMAGE
from paceline.spec.resources import shown_bytes
from paceline_control.store.contents.datasets import PATTERN, is_versioned
from paceline_control.store.contents.outputs import as_dataset
from paceline_control.store.models import Dataset, Input


def settle(session: Session, spec: WorkloadSpec, pinned: Sequence[Input]) -> Decisions:
    """Decide `stream: auto` in a spec that has been pinned. Raises SpecError if its data cannot be read as it asks."""
    datasets, parents = dict(_datasets(session, spec, pinned)), spec.parents()
    if isinstance(spec, JobSpec) and not spec.data.dataset:
        for role in (each for each in ROLES if each in datasets and spec.field_of(each) in parents):
            check_dataset(spec, role, Inspection(**datasets[role].inspection))
    if isinstance(spec, ScriptSpec):
        for role, each in datasets.items():
            if role == IMAGE and each.file_count != 1:
                raise SpecError({IMAGE: f'must be {FORMS}, but "{each.name}" has {each.file_count:,} files'})
            if not spec.may_copy(role) and (not each.source or each.inspection.get(PATTERN)):
                raise SpecError({f"{role}.copy": "can be false only for a whole folder or prefix that is registered"})
    if not isinstance(spec, JobSpec | PredictSpec) or spec.why_not_streamed() or _has_own_dataset(spec):
        return {}
    section, role, path = (
        (spec.data, "train", "data") if isinstance(spec, JobSpec) else (spec.predict, "data", "predict")
    )
    if not (dataset := datasets.get(role)) and spec.field_of(role) in parents:
        return {}
    hindrance = _hindrance(dataset) if dataset else "it is built in"
    if section.stream is True and hindrance:
        raise SpecError({f"{path}.stream": f"cannot be true for {spec.field_of(role)}, as {hindrance}"})
    if section.stream != "auto" or not dataset:
        return {}
    need = _need_to_stream(dataset, AUTO_STREAM_BYTES)
    section.stream = bool(need and not hindrance)
    reason = (need and hindrance) or need or f"the dataset has no more than {shown_bytes(AUTO_STREAM_BYTES)}"
    return {f"{path}.stream": Decision(value=section.stream, reason=reason)}


def is_streamed(spec: WorkloadSpec, role: str, dataset: Dataset) -> bool:
    if isinstance(spec, PredictSpec):
        return spec.predict.stream is True and role == "data"
    if not (isinstance(spec, JobSpec) and spec.data.stream is True and role in ROLES) or _has_own_dataset(spec):
        return False
    return role == "train" or bool(_need_to_stream(dataset, SCORED_STREAM_BYTES) and not _hindrance(dataset))


def decoded_bytes(spec: WorkloadSpec, role: str, dataset: Dataset) -> int:
    """The least that a job writes beside the dataset's files. A job is failed by this, so it is never a guess."""
    found, is_zip = Inspection(**dataset.inspection), is_lone_zip([file["name"] for file in dataset.files])
    if role == IMAGE:
        return dataset.size
    if isinstance(spec, ScriptSpec) or (_has_own_dataset(spec) and role in ROLES):
        is_unpacked = spec.may_copy(role) and is_zip if isinstance(spec, ScriptSpec) else is_zip or not _lies(dataset)
        return dataset.size * is_unpacked
    if not (isinstance(spec, JobSpec) and role in ROLES):
        return 0
    if is_streamed(spec, role, dataset):
        return image_sample_bytes(dataset.size) * (found.form == "images")
    if found.arrays:  # by default the largest has the features
        sizes = [
            math.prod(each.shape) * max(8, int(re.sub(r"\D", "", each.dtype) or 8)) // 8
            for each in found.arrays.values()
        ]
        return min(sizes) if spec.data.features or spec.data.views else max(sizes)
    if found.form == "images" and not (found.shards or is_zip) and (size := spec.data.image_size):
        return dataset.file_count * math.prod(size)
    if found.stream_format == "parquet" and not found.shards:  # each file is copied while it is decoded
        return dataset.size // dataset.file_count
    return 0


def needs(session: Session, spec: WorkloadSpec, pinned: Sequence[Input]) -> dict[str, int]:
    """The bytes for each purpose, on a worker that sees the registered folders."""
    found: dict[str, int] = {}
    for role, dataset in _datasets(session, spec, pinned):
        is_address = isinstance(spec, ScriptSpec) and not spec.may_copy(role) and is_in_s3(dataset)
        is_copied, streams = not (is_address or _lies(dataset)), is_streamed(spec, role, dataset)
        found |= needs_of(spec.field_of(role), dataset.size, decoded_bytes(spec, role, dataset), is_copied, streams)
    return found


def is_in_s3(dataset: Dataset) -> bool:
    return bool(dataset.source and dataset.source.startswith("s3://"))


def _lies(dataset: Dataset) -> bool:
    """Whether it is a folder that a worker can read in place."""
    return is_versioned(dataset) and not is_in_s3(dataset)


def _has_own_dataset(spec: WorkloadSpec) -> bool:
    return isinstance(spec, JobSpec) and bool(spec.data.dataset)


def _datasets(session: Session, spec: WorkloadSpec, pinned: Sequence[Input]) -> Iterator[tuple[str, Dataset]]:
    rows = {each.field: each for each in pinned if each.checkpoint_id}
    for role, reference in spec.uploads().items():
        if row := rows.get(spec.field_of(role)):
            yield role, as_dataset(row)
        elif dataset := session.scalar(select(Dataset).where(Dataset.id == reference)):
            yield role, dataset


def _need_to_stream(dataset: Dataset, most_bytes: int) -> str | None:
    if dataset.size > most_bytes:
        return f"the dataset has {shown_bytes(dataset.size)}, which is over {shown_bytes(most_bytes)}"
    if dataset.inspection.get("form") == "table" and dataset.file_count > MAX_TABLE_FILES:
        return f"the table is in over {MAX_TABLE_FILES:,} files"
    return None


def _hindrance(dataset: Dataset) -> str | None:
    if dataset.source and not is_versioned(dataset):
        return "it was registered by an older release; register it again"
    if "stream_format" not in dataset.inspection:
        return "it was uploaded with an older release; upload it again with `paceline upload`"
    if dataset.inspection["stream_format"]:
        return None
    if problem := dataset.inspection.get("problem"):
        return f"it cannot be read: {problem}"
    if packed := [
        file["name"] for file in dataset.files if file["name"].lower().endswith((".gz", ".tgz", ".bz2", ".xz", ".zst"))
    ]:
        return f"{packed[0]} is compressed, and so cannot be read a block at a time; decompress it"
    return "only Parquet, JSON Lines, WebDataset's tars and folders of images can be streamed"
