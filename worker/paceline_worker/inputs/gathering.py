"""Decides how a job gets each of its datasets on this worker, sees that all of it fits, and gets them."""

import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from paceline.errors import MissingObjectError
from paceline.formats.files import code_folder
from paceline.formats.files.ranged import FileListing
from paceline.formats.files.streams import DataError, naming, seekable
from paceline.formats.files.unpacking import unpack
from paceline.formats.files.zipped import is_lone_zip, list_members
from paceline.plane import room
from paceline.plane.interface import ListedInput
from paceline.spec import ScriptSpec
from paceline.spec.image import IMAGE
from paceline.spec.resources import shown_bytes
from paceline.spec.training.pretrained import BASE
from paceline.states import Outcome
from paceline_worker.attempt.fetching import SAME_STORAGE, Fetcher
from paceline_worker.attempt.scope import AttemptScope
from paceline_worker.disk import WAITING
from paceline_worker.inputs.in_place import FolderInPlace, folder_of, spread
from paceline_worker.inputs.remote import Meter, RemoteDataset
from paceline_worker.inputs.serving import DataServer
from paceline_worker.status import EndedEarlyError
from paceline_worker.workload import LocalDataset, StreamedInput

CHECKED_OBJECTS = 1000
"""Of a dataset in S3 that a script reads by itself."""
GROWTH = 10
"""Decoded data may be so many times its files' size. Before the disk is found too small, the cache must give way."""
ROOM_SECONDS = 1.0


@dataclass
class _Wanted:
    role: str
    remote: RemoteDataset
    key: str
    """Its folders in the cache begin with this."""
    is_address: bool
    in_place: FolderInPlace | None

    @property
    def is_zip(self) -> bool:
        return len(self.remote.listing) == 1 and is_lone_zip([self.remote.listing[0].name])


class Inputs:
    def __init__(self, scope: AttemptScope) -> None:
        context, ticket, outbox = scope.context, scope.ticket, scope.outbox
        self.server = DataServer(context.plane, ticket, scope.assignment, outbox, scope.scratch / "data.socket")
        self.fetcher = Fetcher(context.plane, ticket, outbox, scope.check)
        self._context, self._ticket, self._assignment, self._spec = context, ticket, scope.assignment, scope.spec
        self._outbox, self._check, self._held, self._scratch = outbox, scope.check, scope.held, scope.scratch
        self._owner_key, self._limits = scope.owner_key, context.settings.limits
        self._is_sandboxed = bool(context.policy.is_sandboxed and scope.spec.factories())
        self._wanted: list[_Wanted] = []
        self._spare_bytes = 0
        scope.held.callback(self.server.close)

    def gather(self, references: Mapping[str, str], beside: Mapping[str, int]) -> dict[str, LocalDataset]:
        """The datasets of these roles. `beside` has the bytes that the job needs for other purposes."""
        wanted = [self._find(role, reference) for role, reference in references.items()]
        self._wanted += wanted
        needs = {purpose: size for each in wanted for purpose, size in self._needs(each).items()}
        self.await_room(needs | dict(beside))
        local = {}
        for each in wanted:
            with self._blaming(each):
                local[each.role] = self._get(each)
            self._tell(each)
        return local

    def lone_file(self, role: str, reference: str) -> tuple[str, ListedInput, Callable[[Path], None]]:
        """For a dataset that is not kept as it is: its key in the cache, its listing, and what copies it to a path."""
        wanted = self._find(role, reference)

        def copy(path: Path) -> None:
            with self._blaming(wanted):
                wanted.remote.copy({wanted.remote.listing[0].name: path})

        return wanted.key, wanted.remote.listed, copy

    def check_unchanged(self) -> None:
        """For when the job has ended. Unless it streamed a folder, nothing else would notice a change meanwhile."""
        for each in self._wanted:
            try:
                if each.in_place and not each.remote.listed.is_streamed:
                    each.in_place.check(lambda _: None)
            except (DataError, OSError) as error:
                message = f"{each.remote.field} changed while the job ran: {error}"
                if self._spec.reads_own_data:  # a built-in trainer has read it all before its first step
                    raise EndedEarlyError(Outcome.FAILED, message, "data") from None
                self._outbox.event("warning", f"{message}.")

    def decoding_cache(self, key: str) -> Path:
        """Sandboxed code may write anything there, so nothing but its owner's sandboxed code reads that cache."""
        return self._cached(f"{key}-sandboxed-{self._owner_key}" if self._is_sandboxed else key)

    def _cached(self, key: str) -> Path:
        return self._held.enter_context(self._context.disk.cached(key))

    def _find(self, role: str, reference: str) -> _Wanted:
        if not (listed := self.fetcher.listing(field := self._spec.field_of(role))):
            fault = f"{field}: {reference} was deleted, or is no longer shared with {self._assignment.owner}"
            raise EndedEarlyError(Outcome.FAILED, fault, "data")
        remote = RemoteDataset(self._context.plane, self._ticket, field, listed, self._outbox, self._check_reads)
        # With the kind, as one file can be written to have the hash of several, and of another user's.
        kind = "code" if listed.is_code_folder else "listed" if listed.listing else len(listed.files)
        folder = folder_of(listed.source)
        is_address = isinstance(self._spec, ScriptSpec) and not (folder or self._spec.may_copy(role))
        wanted = _Wanted(role, remote, f"{listed.sha256}-{kind}", is_address, None)
        with self._blaming(wanted):
            if folder and listed.listing and (in_place := FolderInPlace(folder, remote.listing)).is_here():
                is_usable = not self._is_sandboxed or in_place.suits_a_sandbox(self._context.settings.home)
                wanted.in_place = in_place if is_usable else None
        return wanted

    def _check_reads(self) -> None:
        """Once the ranks run, a request to stop must not end their reads: they need those to finish their step."""
        if self.server.is_closed:
            raise EndedEarlyError(Outcome.STOPPED)
        if not self.server.is_in_use:
            self._check()

    def _needs(self, wanted: _Wanted) -> dict[str, int]:
        listed = wanted.remote.listed
        is_copied = not (wanted.in_place or wanted.is_address)
        return room.needs_of(wanted.remote.field, listed.size, listed.decoded_bytes, is_copied, listed.is_streamed)

    def await_room(self, needs: dict[str, int]) -> None:
        """What other attempts hold will come free. So the job waits for them, if that would be enough."""
        disk, total, mark = self._context.disk, sum(needs.values()), self._scratch / WAITING
        own = tuple(each.key for each in self._wanted)
        decoded = () if self._spec.unpacks_uploads else (each.remote.listed for each in self._wanted)
        most = self._context.settings.stream_cache_bytes
        spare = sum(2 * min(each.size, most) if each.is_streamed else GROWTH * each.size for each in decoded)
        while (found := disk.make_room(total, own, spare)) < total:
            if not disk.is_shared(self._scratch) or total > disk.room:
                has = f'and the worker "{self._context.info.name}" has room for {shown_bytes(found)}'
                raise EndedEarlyError(Outcome.UNFIT, f"{room.needed(needs)}, {has}. {room.remedy(self._spec)}")
            if not mark.exists():
                self._outbox.event("waiting", f"Waiting for other jobs to free the disk, as {room.needed(needs)}.")
                mark.touch()
            self._check()
            time.sleep(ROOM_SECONDS)
        mark.unlink(missing_ok=True)
        self._spare_bytes = found - total

    @contextmanager
    def _blaming(self, wanted: _Wanted) -> Iterator[None]:
        """A worker with the servers' credentials reads a folder only as it sees it, so another may do better."""
        field, folder = wanted.remote.field, folder_of(wanted.remote.listed.source)
        try:
            yield
        except MissingObjectError as error:
            raise EndedEarlyError(Outcome.LOST, f"{error}; {SAME_STORAGE}") from None
        except DataError as error:
            if wanted.in_place or not folder:
                raise EndedEarlyError(Outcome.FAILED, f"{field}: {error}", "data") from None
            other = f'If it is as it was, the worker "{self._context.info.name}" does not have that folder at {folder}.'
            raise EndedEarlyError(Outcome.UNFIT, f"{field}: {error}. {other}") from None

    def _tell(self, wanted: _Wanted) -> None:
        listed, place = wanted.remote.listed, folder_of(wanted.remote.listed.source)
        is_away = place and not wanted.in_place
        if (listed.source or listed.is_streamed) and (is_away or not self._assignment.node):
            how = "reads" if wanted.in_place or wanted.is_address else "has a copy of"
            facts = f"{len(wanted.remote.listing):,} files, {shown_bytes(listed.size)}, hash {listed.sha256[:12]}"
            version = f"version {listed.version} of " if listed.version else ""  # a job's output has none
            what = f'{version}"{listed.name}" ({facts})'
            where = f", from {place or listed.source}" if listed.source else ""
            why = (
                f', which the worker "{self._context.info.name}" cannot read in place'
                if is_away and listed.listing
                else ""
            )
            message = f"{'streams' if listed.is_streamed else how} {what}{where}{why}"
            self._outbox.event("input", f"As {wanted.remote.field}, it {message}.")

    def _get(self, wanted: _Wanted) -> LocalDataset:
        remote, in_place, listed = wanted.remote, wanted.in_place, wanted.remote.listed
        local = LocalDataset(name=listed.name, cache=self.decoding_cache(wanted.key))
        if in_place and (self._is_sandboxed or getattr(self._spec, IMAGE, None)):
            local.mounts, local.hidden = in_place.mounts, in_place.hidden
        wants_folder = wanted.role not in ("code", BASE) and self._spec.reads_own_data
        if wanted.is_address:
            remote.check(spread(remote.listing, CHECKED_OBJECTS))
            local.address = listed.source
        elif listed.is_streamed:
            local.streamed = self._stream(wanted)
        elif in_place:
            is_plain = in_place.check(self._metered("checking", remote))
            if wants_folder and not wanted.is_zip:
                link = partial(in_place.link_into, alive=self._check)
                local.folder = in_place.path if is_plain else self._folder(wanted, "links", link)
            if not (local.folder and self._spec.unpacks_uploads):
                local.files = dict(in_place.paths())
        elif not (wants_folder and self._spec.unpacks_uploads):
            store = self._cached(f"code-{self._owner_key}" if listed.is_code_folder else wanted.key)
            local.files, local.mounts = _paths(remote, store), [store]
            remote.copy(local.files)
        if wanted.role == "code" and (self._spec.unpacks_uploads or self._spec.packages):
            local.folder = self._unpack_code(listed, local.files)
        elif wants_folder and self._spec.unpacks_uploads and not (local.folder or local.address):
            local.folder = self._folder(wanted, "files", partial(self._fill, wanted, local.files))
        local.mounts += [local.folder] if local.folder and wanted.role != "code" else []
        return local

    def _metered(self, activity: str, remote: RemoteDataset) -> Callable[[int], None]:
        meter = Meter(self._outbox, activity, remote.field, remote.listed.size)

        def advance(count: int) -> None:
            self._check()
            meter.add(count)

        return advance

    def _folder(self, wanted: _Wanted, kind: str, fill: Callable[[Path], None]) -> Path:
        key = f"{wanted.key}-{kind}-{wanted.remote.listing.sha256[:16]}"  # the hash of one file leaves out its name
        return self._held.enter_context(self._context.disk.unaltered(key, fill))

    def _fill(self, wanted: _Wanted, files: dict[str, Path], folder: Path) -> None:
        """Files are downloaded beside the folder, where a later attempt finds those that have come, and then moved."""
        (coming := folder.with_name("coming")).mkdir(exist_ok=True)
        if not files:
            files = {file.name: coming / str(number) for number, file in enumerate(wanted.remote.listing)}
            wanted.remote.copy(files)
        if wanted.is_zip:
            unpack(files, folder, self._limits, self._check)
        for name, path in () if wanted.is_zip else files.items():
            with naming(name, FileExistsError, IsADirectoryError, NotADirectoryError):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                path.rename(folder / name)
        shutil.rmtree(coming)

    def _unpack_code(self, listed: ListedInput, files: dict[str, Path]) -> Path:
        limits = {"max_files": code_folder.MAX_FILES, "max_expanded_bytes": code_folder.MAX_BYTES}
        unpack(files, folder := self._scratch / "work", self._limits.model_copy(update=limits), self._check)
        for file in (each for each in listed.files.values() if each.get("executable")):
            (folder / file["name"]).chmod(0o755)
        for name in (each for each in files if Path(each).name == code_folder.EMPTY_MARK):
            (folder / name).unlink()
        return folder

    def _stream(self, wanted: _Wanted) -> StreamedInput:
        remote, archive = wanted.remote, wanted.remote.listing[0] if wanted.is_zip else None
        if not wanted.in_place:
            remote.check(spread(remote.listing, 1))
        listing = self._members(wanted) if archive else remote.listing
        (path := self._scratch / f"listing-{wanted.role}").write_bytes(listing.lines)
        (cache := self._scratch / "blocks").mkdir(exist_ok=True)
        self.server.serve(remote)
        # The other half of what is free stays so, for checkpoints and for other jobs.
        fitting = (
            room.least_stream_cache(remote.listed.size) + min(self._spare_bytes, shutil.disk_usage(cache).free) // 2
        )
        return StreamedInput(
            field=remote.field,
            listing=path,
            socket=self.server.path,
            folder=wanted.in_place.path if wanted.in_place else None,
            zip=archive,
            cache=cache,
            cache_bytes=min(self._context.settings.stream_cache_bytes, fitting),
        )

    def _members(self, wanted: _Wanted) -> FileListing:
        def fill(folder: Path) -> None:
            archive = wanted.remote.listing[0]
            stream = seekable(partial(wanted.remote.read, archive), archive.size)
            (folder / "listing").write_bytes(list_members(archive.name, stream, self._limits).lines)

        return FileListing((self._folder(wanted, "members", fill) / "listing").read_bytes())


def _paths(remote: RemoteDataset, store: Path) -> dict[str, Path]:
    """Files lie under their hashes or, if they have none, their numbers."""
    is_numbered = bool(remote.listed.listing)
    return {file.name: store / (str(at) if is_numbered else file.version) for at, file in enumerate(remote.listing)}
