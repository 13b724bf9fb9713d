"""Uploaded datasets. A name used again makes a new version; a job is pinned to one version's id."""

import hashlib
from collections.abc import Mapping
from typing import IO, Any

from sqlalchemy import delete, func, or_, select
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, NotFoundError
from paceline.formats.arrays import DataError, open_arrays
from paceline.formats.digests import dataset_sha256
from paceline.formats.roles import BUILTIN_PREFIX, BUILTINS, choose_arrays
from paceline.spec import DataSpec, SpecError
from paceline.spec.fields import nearest, unknown
from paceline.storage import Storage
from paceline.store import garbage
from paceline.store.database import Database, now
from paceline.store.models import Dataset, Garbage, Job, Json, new_id
from paceline.store.pages import Page, Window, read_page
from paceline.store.states import ENDED

UPLOAD_SECONDS = 86_400
"""After this long, the objects of an upload that never got its row are garbage."""


def file_key(dataset_id: str, index: int) -> str:
    """Files are stored by number, so that no user's name becomes a path."""
    return f"{garbage.dataset_prefix(dataset_id)}/{index}"


class Datasets:
    def __init__(self, database: Database, storage: Storage) -> None:
        self._database = database
        self._storage = storage

    def add(self, name: str, files: Mapping[str, IO[bytes]]) -> Dataset:
        dataset = Dataset(id=new_id("ds"), name=name, files=[_describe(*each) for each in files.items()])
        dataset.sha256 = dataset_sha256({file["name"]: file["sha256"] for file in dataset.files})
        dataset.size = sum(file["size"] for file in dataset.files)
        try:
            with open_arrays(files) as arrays:
                dataset.arrays = {key: {"shape": each.shape, "dtype": each.dtype.name} for key, each in arrays.items()}
                dataset.problem = None
        except DataError as error:
            dataset.arrays, dataset.problem = None, str(error)

        prefix = garbage.dataset_prefix(dataset.id)
        with self._database.write() as session:
            garbage.discard(session, prefix, delay=UPLOAD_SECONDS)
        for index, stream in enumerate(files.values()):
            self._storage.put(file_key(dataset.id, index), stream)
        with self._database.write() as session:
            if session.get_bind().dialect.name == "postgresql":
                session.execute(select(func.pg_advisory_xact_lock(func.hashtext(name))))
            dataset.version = (session.scalar(select(func.max(Dataset.version)).where(Dataset.name == name)) or 0) + 1
            dataset.created_at = now(session)
            session.add(dataset)
            session.execute(delete(Garbage).where(Garbage.prefix == prefix))
        return dataset

    def get(self, reference: str) -> Dataset:
        with self._database.read() as session:
            return find_dataset(session, reference)

    def page(self, window: Window, **equal: str | None) -> Page[Dataset]:
        conditions = [getattr(Dataset, column) == value for column, value in equal.items() if value is not None]
        with self._database.read() as session:
            return read_page(session, Dataset.number, conditions, window, newest_first=True)

    def delete(self, reference: str) -> None:
        with self._database.write() as session:
            dataset = find_dataset(session, reference)
            # A submit holds a shared lock on its datasets, so none can slip in after the check below.
            session.execute(select(Dataset.id).where(Dataset.id == dataset.id).with_for_update())
            uses = [Job.spec["data"][role].as_string() == dataset.id for role in ("train", "validation")]
            if job := session.scalar(select(Job).where(Job.state.not_in(ENDED), or_(*uses)).limit(1)):
                raise ConflictError(f'the {job.state} job {job.id} ("{job.name}") uses this dataset')
            session.execute(delete(Dataset).where(Dataset.id == dataset.id))
            garbage.discard(session, garbage.dataset_prefix(dataset.id))


def find_dataset(session: Session, reference: str) -> Dataset:
    """The dataset with this id, or the newest version with this name."""
    for column in (Dataset.id, Dataset.name):
        newest = select(Dataset).where(column == reference).order_by(Dataset.number.desc()).limit(1)
        if dataset := session.scalar(newest):
            return dataset
    names = session.scalars(select(Dataset.name).order_by(Dataset.number.desc()).limit(1000))
    builtin = BUILTIN_PREFIX + reference.lower()
    likely = builtin if builtin in BUILTINS else nearest(reference, names)
    raise NotFoundError(f'no dataset "{reference}"; ' + (f'did you mean "{likely}"?' if likely else "upload it first"))


def pin(session: Session, data: DataSpec) -> DataSpec:
    """Put ids in place of dataset names, and check the names of arrays against each dataset's headers."""
    pinned: dict[str, str] = {}
    problems: dict[str, str] = {}
    for role, reference in data.datasets().items():
        try:
            pinned[role], shapes = _pin_one(session, reference)
            if shapes:  # a file that cannot be read fails the job, where the error has a kind
                choose_arrays(shapes, data, role)
        except NotFoundError as error:
            problems[f"data.{role}"] = str(error)
        except SpecError as error:
            problems |= error.problems
    if problems:
        raise SpecError(problems)
    return data.model_copy(update=pinned)


def _pin_one(session: Session, reference: str) -> tuple[str, Mapping[str, Any]]:
    if (builtin := reference.lower()).startswith(BUILTIN_PREFIX):
        if builtin not in BUILTINS:
            raise NotFoundError(unknown("dataset", reference, BUILTINS))
        return builtin, BUILTINS[builtin]
    dataset = find_dataset(session, reference)
    if not session.scalar(select(Dataset.id).where(Dataset.id == dataset.id).with_for_update(read=True)):
        raise NotFoundError(f'the dataset "{reference}" has just been deleted')
    return dataset.id, {name: array["shape"] for name, array in (dataset.arrays or {}).items()}


def _describe(name: str, stream: Any) -> Json:
    stream.seek(0)
    digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return {"name": name, "size": stream.seek(0, 2), "sha256": digest}
