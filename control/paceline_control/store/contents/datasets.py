"""Uploaded and registered datasets. A name used again makes a new version; a job is pinned to one version's id."""

import hashlib
import io
import itertools
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import IO, Any, TypeVar

from sqlalchemy import delete, false, func, select
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, ForbiddenError, NoRoomError, NotFoundError, nearest, unknown
from paceline.formats.files.code_folder import listing_sha256
from paceline.formats.files.digests import dataset_sha256
from paceline.formats.files.ranged import FileListing
from paceline.formats.files.streams import DataError, Opener, own_position
from paceline.formats.inspection import ArrayHeader, Inspection, inspect_files
from paceline.formats.pretrained import sources_of
from paceline.formats.roles import BUILTIN_PREFIX, BUILTINS, check_dataset
from paceline.names import is_dataset_id
from paceline.settings import Settings
from paceline.spec import JobSpec, SpecError, validate
from paceline.spec.data import ROLES
from paceline.spec.image import IMAGE, as_official
from paceline.spec.workload import WorkloadSpec
from paceline_control.sources import open_source, split_pattern
from paceline_control.storage import Storage, StorageError, UnreachableObjectError
from paceline_control.store import counters
from paceline_control.store.accounts import quotas
from paceline_control.store.accounts.projects import check_member, check_owner, seen_by
from paceline_control.store.accounts.users import find_user
from paceline_control.store.contents import code_files, garbage, inputs, outputs, pretrained, privacy
from paceline_control.store.database import Database, now, one_at_a_time
from paceline_control.store.models import Checkpoint, CodeFile, Counter, Dataset, Garbage, Json, Transfer, new_id
from paceline_control.store.pages import Page, Window, equal_to, read_page
from paceline_control.store.queue.lifecycle import find_job
from paceline_control.store.registry import holds

UPLOAD_SECONDS = 86_400
"""After this long, the objects of an upload that never got its row are garbage."""
FILES_IN_ROW = 100
MAX_READERS = 4
"""Processes that read headers for one API at a time. No user has more than one of them."""
MAX_CODE_BYTES = 32 << 20
"""Every checkpoint of a job carries its code."""
PATTERN = "pattern"
"""In the inspection of a dataset that has only some of its source's files."""
_DELETIONS = "datasets_deleted"

Spec = TypeVar("Spec", bound=WorkloadSpec)


def file_key(dataset_id: str, index: int) -> str:
    """Files are stored by number, so that no user's name becomes a path."""
    return f"{garbage.dataset_prefix(dataset_id)}/{index}"


def listing_key(dataset_id: str) -> str:
    return f"{garbage.dataset_prefix(dataset_id)}/files.json"


def is_versioned(dataset: Dataset) -> bool:
    """Whether its files are known by their versions. Uploads, and what older releases registered, have hashes."""
    return "version" in dataset.files[0]


class Datasets:
    def __init__(self, database: Database, storage: Storage, settings: Settings) -> None:
        self._database = database
        self._storage = storage
        self._settings = settings
        self._readers = threading.Semaphore(MAX_READERS)
        self._reading: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self.versions = lru_cache(maxsize=8)(self._versions)

    def add(
        self,
        owner: str,
        name: str,
        files: Mapping[str, IO[bytes]],
        upload_id: str | None = None,
        project: str | None = None,
        once: bool = False,
    ) -> Dataset:
        """Store uploaded files. The dataset takes the place, and the id, of the room that was reserved for them.

        With `once`, raise ConflictError if the owner has a base model of this name by the time that they are stored.
        """

        def open_file(file: str) -> IO[bytes]:
            return own_position(files[file])

        def store(dataset_id: str) -> None:
            for index, file in enumerate(files):
                with open_file(file) as stream:
                    self._storage.put(file_key(dataset_id, index), stream)

        for stream in files.values():
            stream.fileno()  # moves a small upload from memory to disk
            stream.flush()
        dataset = Dataset(id=upload_id or new_id("ds"), owner=owner, project=project, name=name, source=None)
        return self._create(dataset, files, open_file, store, once)

    def register(self, owner: str, name: str, location: str, project: str | None = None) -> Dataset:
        """Pin files where they lie, by their sizes and times or ETags. Only headers are read."""
        try:
            location, pattern = split_pattern(location)
            url, source, listing = open_source(location, pattern, self._settings)
            dataset = Dataset(id=new_id("ds"), owner=owner, project=project, name=name, source=url)
            sizes = {file.name: file.size for file in listing}
            self._inspect(dataset, sizes, source.open)
            dataset.inspection |= {PATTERN: pattern} if pattern else {}
            dataset.sha256 = hashlib.sha256(f"{url} {listing.sha256}".encode()).hexdigest()
            dataset.size, dataset.file_count = sum(sizes.values()), len(sizes)
            dataset.files = [file._asdict() for file in itertools.islice(listing, FILES_IN_ROW)]
            return self._store(dataset, lambda to: self._storage.put(listing_key(to), io.BytesIO(listing.lines)))
        except (UnreachableObjectError, DataError) as error:
            raise SpecError({"source": str(error)}) from None

    def add_code(
        self, owner: str, name: str, parts: Mapping[str, IO[bytes]], upload_id: str, project: str | None = None
    ) -> Dataset:
        """Store a code folder, from its listing and the contents of those files that its owner had not stored."""
        if set(parts) != {"listing.json", "contents"}:
            raise SpecError({"file": "send two files, called listing.json and contents"})
        try:
            document = json.loads(parts["listing.json"].read(code_files.MAX_LISTING_BYTES))
        except (ValueError, RecursionError):
            raise SpecError({"file": "listing.json is not JSON, or is too long"}) from None
        upload = validate(code_files.CodeUpload, document)
        parts["contents"].fileno()  # moves a small upload from memory to disk
        parts["contents"].flush()
        streams = upload.slices(parts["contents"])
        dataset = Dataset(id=upload_id, owner=owner, project=project, name=name, source=None, by_hash=True)
        dataset.sha256, dataset.inspection = listing_sha256(upload.files), Inspection(form="code").model_dump()

        def admit(session: Session) -> None:
            new_bytes = code_files.use(session, owner, upload_id, upload)
            with session.no_autoflush:  # the new files are not to be counted twice
                quotas.admit_upload(session, find_user(session, owner), new_bytes)

        listing = [entry.model_dump() for entry in upload.files]
        return self._store_hashed(dataset, listing, partial(code_files.put, self._storage, streams=streams), admit)

    def code_keys(self, owner: str, hashes: Collection[str]) -> dict[str, str]:
        """Where those of these files of code lie that the user has stored."""
        with self._database.read() as session:
            return {sha256: file.key for sha256, file in code_files.stored(session, owner, hashes).items()}

    def listing(self, dataset: Dataset) -> list[Json]:
        """All of its files."""
        if is_versioned(dataset):
            return [file._asdict() for file in self.versions(dataset.id)]
        if dataset.file_count <= len(dataset.files):
            return dataset.files
        return list(json.load(self._storage.open(listing_key(dataset.id))))

    def _versions(self, dataset_id: str) -> FileListing:
        """The files of a dataset that `is_versioned`."""
        key = listing_key(dataset_id)
        return FileListing(b"".join(self._storage.read(key, 0, self._storage.size(key))))

    def objects(self, dataset: Dataset) -> Json:
        """Its files by name, each with its object's `key`: in its source, if it is registered."""
        files = self.listing(dataset)
        shared = self.code_keys(dataset.owner, {file["sha256"] for file in files}) if dataset.by_hash else {}
        keys = (shared.get(file.get("sha256", ""), file_key(dataset.id, index)) for index, file in enumerate(files))
        return {
            file["name"]: file | {"key": file["name"] if dataset.source else key}
            for file, key in zip(files, keys, strict=True)
        }

    def _create(
        self,
        dataset: Dataset,
        names: Collection[str],
        open_file: Opener,
        store: Callable[[str], None],
        once: bool = False,
    ) -> Dataset:
        self._inspect(dataset, names, open_file)
        with ThreadPoolExecutor(4) as pool:
            files = list(pool.map(lambda file: _describe(file, open_file(file)), names))
        dataset.sha256 = dataset_sha256({file["name"]: file["sha256"] for file in files})

        def admit(session: Session) -> None:
            if once and dataset.name in pretrained.stored(session, dataset.owner, dataset.name):
                raise ConflictError(f"{dataset.name} is stored already")
            quotas.admit_upload(session, find_user(session, dataset.owner), sum(file["size"] for file in files))

        with self._database.read() as session:
            admit(session)
        return self._store_hashed(dataset, files, store, admit)

    def _inspect(self, dataset: Dataset, names: Collection[str], open_file: Opener) -> None:
        with self._reading[dataset.owner], self._readers:
            dataset.inspection = inspect_files(names, open_file, self._settings.limits).model_dump(mode="json")

    def _store_hashed(
        self, dataset: Dataset, files: list[Json], store: Callable[[str], None], admit: Callable[[Session], None]
    ) -> Dataset:
        def store_with_listing(dataset_id: str) -> None:
            store(dataset_id)
            if len(files) > FILES_IN_ROW:
                self._storage.put(listing_key(dataset_id), io.BytesIO(json.dumps(files).encode()))

        dataset.files = files[:FILES_IN_ROW]
        dataset.size, dataset.file_count = sum(file["size"] for file in files), len(files)
        return self._store(dataset, store_with_listing, admit)

    def _store(
        self, dataset: Dataset, store: Callable[[str], None], admit: Callable[[Session], None] = lambda _: None
    ) -> Dataset:
        """`admit` runs in the transaction that lists the dataset, under its owner's lock."""
        dataset.contents = None
        prefixes = [
            garbage.dataset_prefix(dataset.id),
            *([code_files.prefix_of(dataset.id)] if dataset.by_hash else []),
        ]
        with self._database.write() as session:
            check_member(session, dataset.owner, dataset.project)
            for prefix in prefixes:
                garbage.discard(session, prefix, delay=UPLOAD_SECONDS)
        try:
            store(dataset.id)
            self._list(dataset, prefixes, admit)
        except (
            ConflictError,
            NoRoomError,
            SpecError,
            StorageError,
        ):  # it is surely not listed, so its objects need not wait a day
            with self._database.write() as session:
                for prefix in prefixes:
                    garbage.discard(session, prefix)
            raise
        return dataset

    def _list(self, dataset: Dataset, prefixes: list[str], admit: Callable[[Session], None]) -> None:
        with self._database.write() as session:
            check_member(session, dataset.owner, dataset.project)
            one_at_a_time(session, f"user {dataset.owner}")
            admit(session)
            namesakes = (Dataset.owner == dataset.owner, Dataset.name == dataset.name)
            dataset.version = (session.scalar(select(func.max(Dataset.version)).where(*namesakes)) or 0) + 1
            dataset.created_at = now(session)
            session.add(dataset)
            session.execute(delete(Transfer).where(Transfer.id == dataset.id))
            session.execute(delete(Garbage).where(Garbage.prefix.in_(prefixes)))

    def get(self, caller: str, reference: str) -> Dataset:
        with self._database.read() as session:
            return find_dataset(session, reference, caller)

    def base_of(self, job_id: str, reader: str) -> tuple[Json, float]:
        """The stored files of a job's base model, and their time."""
        with self._database.read() as session:
            (top, uploaded), *_ = stack = inputs.base_of(session, job := find_job(session, job_id))
        if uploaded:
            return self.objects(uploaded), uploaded.created_at
        layers = [self.objects(dataset) if dataset else row.files for row, dataset in stack]
        files = sources_of(str(top.source_job_id), layers)
        if reader != job.owner and privacy.has_private(files):
            raise ForbiddenError(privacy.refusal(job, "its base model"))
        return files, job.created_at

    def page(self, caller: str, window: Window, **equal: str | None) -> Page[Dataset]:
        with self._database.read() as session:
            conditions = [seen_by(session, caller, Dataset), *equal_to(Dataset, equal)]
            return read_page(session, Dataset.number, conditions, window, newest_first=True)

    def move(self, caller: str, reference: str, project: str | None) -> Dataset:
        """Put one version into a project, or with None make it private."""
        with self._database.write() as session:
            check_owner(caller, dataset := find_dataset(session, reference, caller))
            check_member(session, caller, project)
            holds.check_may_leave(session, [dataset.id], dataset.project, project)
            dataset.project = project
            return dataset

    def delete(self, caller: str, reference: str) -> None:
        check_owner(caller, dataset := self.get(caller, reference))
        code = {file["sha256"] for file in self.listing(dataset)} if dataset.by_hash else set()
        with self._database.write() as session:
            # A submit holds a shared lock on its datasets, so none can slip in after the check below.
            if not session.scalar(select(Dataset.id).where(Dataset.id == dataset.id).with_for_update()):
                raise NotFoundError(f'the dataset "{reference}" has just been deleted')
            holds.check_deletable(session, [dataset.id], caller)
            inputs.check_unused(session, find_dataset(session, dataset.id, caller), caller)
            session.execute(delete(Dataset).where(Dataset.id == dataset.id))
            garbage.discard(session, garbage.dataset_prefix(dataset.id))
            counters.count(session, _DELETIONS)
            if code:
                one_at_a_time(session, f"user {dataset.owner}")
                code_files.release(session, dataset.owner, code)

    def deletions(self) -> float:
        """How many datasets have ever been deleted."""
        with self._database.read() as session:
            return session.scalar(select(Counter.value).where(Counter.name == _DELETIONS)) or 0

    def gone(self, hashes: Collection[str]) -> set[str]:
        """Those of these hashes that no dataset has, no file of a code folder, and no checkpoint's output."""
        missing = set(hashes)
        for column in (Dataset.sha256, CodeFile.sha256):
            asked = list(missing)
            with self._database.read() as session:
                for start in range(0, len(asked), 1000):
                    missing -= set(session.scalars(select(column).where(column.in_(asked[start : start + 1000]))))
        return missing - self._of_checkpoints(missing)

    def _of_checkpoints(self, hashes: set[str]) -> set[str]:
        named = select(Checkpoint.id).where(Checkpoint.id.in_(set(map(outputs.checkpoint_behind, hashes))))
        with self._database.read() as session:
            kept = set(session.scalars(named))
        return {each for each in hashes if outputs.checkpoint_behind(each) in kept}


def find_dataset(session: Session, reference: str, caller: str, project: str | None = None) -> Dataset:
    """The dataset with this id, or the newest version with this name.

    A name is the caller's own or, failing that, one in the `project` that the caller has named. Otherwise any user
    could put data in the place of another's.
    """
    own, seen, named = Dataset.owner == caller, seen_by(session, caller, Dataset), Dataset.name == reference
    shared = (Dataset.project == project) & seen if project else false()
    for match in ((Dataset.id == reference) & seen, named & own, named & shared):
        if dataset := session.scalar(select(Dataset).where(match).order_by(Dataset.number.desc()).limit(1)):
            if other := session.scalar(select(Dataset).where(match, Dataset.owner != dataset.owner).limit(1)):
                both = " and ".join(f"{each.id} of {each.owner}" for each in (dataset, other))
                raise NotFoundError(f'the project has several datasets "{reference}", {both}; give an id')
            return dataset
    if is_dataset_id(reference):
        advice = "Its owner can share it with `paceline edit ID --project PROJECT`"
        raise NotFoundError(f'no dataset "{reference}"; it was deleted, or is not shared with you. {advice}')
    names = session.scalars(select(Dataset.name).where(own | shared).order_by(Dataset.number.desc()).limit(1000))
    builtin = BUILTIN_PREFIX + reference.lower()
    likely = builtin if builtin in BUILTINS else nearest(reference, names)
    raise NotFoundError(f'no dataset "{reference}"; ' + (f'did you mean "{likely}"?' if likely else "upload it first"))


def id_of(session: Session, reference: str, owner: str, field: str) -> str:
    try:
        return find_dataset(session, reference, owner).id
    except NotFoundError as error:
        raise SpecError({field: str(error)}) from None


def pin(session: Session, spec: Spec, owner: str) -> Spec:
    """Put ids in place of the names of datasets, and check the spec against each dataset's headers."""
    spec = spec.model_copy(deep=True)
    pretrained.pin(session, spec, owner)
    problems: dict[str, str] = {}
    for role, reference in spec.named_datasets().items():
        try:
            pinned, size, found = _pin_one(session, reference, owner, spec.project)
            spec.set_upload(role, pinned)
            if isinstance(spec, JobSpec):
                _check_for_training(spec, role, pinned, size, found)
        except NotFoundError as error:
            if role == IMAGE and (tagged := as_official(reference)):
                spec.set_upload(role, tagged)
                continue
            problems[spec.field_of(role)] = str(error)
        except SpecError as error:
            problems |= error.problems
    if problems:
        raise SpecError(problems)
    return spec


def _check_for_training(spec: JobSpec, role: str, dataset_id: str, size: int, found: Inspection) -> None:
    if role == "code" and (size > MAX_CODE_BYTES or dataset_id in BUILTINS or found.form == "table"):
        raise SpecError({role: f"must be a .py file or a zip of them, of up to {MAX_CODE_BYTES >> 20} MiB"})
    # A file that cannot be read is let through, to fail the job with the error kind `data`.
    if role in ROLES and not spec.data.dataset:
        check_dataset(spec, role, found)


def _pin_one(session: Session, reference: str, owner: str, project: str | None) -> tuple[str, int, Inspection]:
    if (builtin := reference.lower()).startswith(BUILTIN_PREFIX):
        if builtin not in BUILTINS:
            raise NotFoundError(unknown("dataset", reference, BUILTINS))
        arrays = {name: ArrayHeader(shape=shape, dtype="") for name, shape in BUILTINS[builtin].items()}
        return builtin, 0, Inspection(form="arrays", arrays=arrays)
    dataset = find_dataset(session, reference, owner, project)
    if not session.scalar(select(Dataset.id).where(Dataset.id == dataset.id).with_for_update(read=True)):
        raise NotFoundError(f'the dataset "{reference}" has just been deleted')
    return dataset.id, dataset.size, Inspection(**dataset.inspection)


def _describe(name: str, stream: Any) -> Json:
    with stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
        return {"name": name, "size": stream.tell(), "sha256": digest}
