"""Sends a job's data and code to the service, unless the service has them."""

import hashlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paceline.client.metering import ByteCount, CountedFile, OnProgress
from paceline.client.transport import Json, Transport, json_body
from paceline.formats.files.archives import write_zip
from paceline.formats.files.code_folder import list_code, listing_sha256
from paceline.formats.files.digests import dataset_sha256
from paceline.formats.files.local import local_files

MAX_LOOSE_FILES = 100

Finder = Callable[[list[Path]], dict[str, Path]]


@contextmanager
def packed(paths: list[Path], progress: OnProgress | None, find: Finder = local_files) -> Iterator[dict[str, Path]]:
    """The files to send. A tree, or a great many files, goes as one zip."""
    files = find(paths)
    if len(files) <= MAX_LOOSE_FILES and not any("/" in name for name in files):
        yield files
        return
    name = (paths[0] if paths[0].is_dir() else paths[0].parent).resolve().name
    with tempfile.NamedTemporaryFile() as archive:
        count = _count(progress, f"Packing {name}", files)
        with io.BufferedWriter(CountedFile(Path(archive.name), "w", count)) as target:
            write_zip(files, target)
        yield {f"{name}.zip": Path(archive.name)}


def _count(progress: OnProgress | None, what: str, files: Mapping[str, Path]) -> ByteCount:
    return ByteCount(progress, what, sum(path.stat().st_size for path in files.values()))


def upload(
    api: Transport,
    files: Mapping[str, Path],
    name: str | None,
    project: str | None,
    progress: OnProgress | None,
    route: str = "/datasets",
) -> Json:
    stems = [file.partition(".")[0] for file in files]
    shared = os.path.commonprefix(stems).rstrip("-_ ")  # noqa: RUF071 - of names, not of paths
    name = name or shared or next(iter(files.values())).absolute().parent.name or "data"
    count = _count(progress, f"Uploading {name}", files)
    with ExitStack() as stack:
        parts = [("file", (file, stack.enter_context(CountedFile(path, "r", count)))) for file, path in files.items()]
        # The answer comes only when the server has stored the last byte, which takes as long as it takes.
        return dict(api.call("POST", route, data={"name": name, "project": project or ""}, files=parts, timeout=None))


def dataset_of(
    api: Transport,
    paths: list[Path],
    project: str | None,
    progress: OnProgress | None,
    name: str | None = None,
    find: Finder = local_files,
) -> str:
    with packed(paths, progress, find) as files:
        count, hashes = _count(progress, f"Hashing {paths[0].name}", files), {}
        for file, path in files.items():
            with CountedFile(path, "r", count) as source:
                hashes[file] = hashlib.file_digest(source, "sha256").hexdigest()
        sha256 = dataset_sha256(hashes)
        # The names too, as a module is imported by its file's name.
        same = (
            each
            for each in _own_uploads(api, sha256, project)
            if {file["name"] for file in each["files"]} == set(files)
        )
        return str((next(same, None) or upload(api, files, name, project, progress))["id"])


def code_of(
    api: Transport, folder: Path, project: str | None, progress: OnProgress | None, left_out: Collection[Path] = ()
) -> Json | None:
    """The dataset of a code folder, for which only the files that the service lacks are sent. None if it is empty."""
    if not (listing := list_code(folder, left_out)):
        return None
    if known := next(_own_uploads(api, listing_sha256(listing), project), None):
        return known
    entries = {entry.sha256: entry for entry in listing}
    sent = api.call("POST", "/datasets/code/missing", **json_body({"sha256": list(entries)}))["sha256"]
    with tempfile.TemporaryDirectory() as scratch:
        parts = {name: Path(scratch, name) for name in ("listing.json", "contents")}
        parts["listing.json"].write_text(json.dumps({"files": [each.model_dump() for each in listing], "sent": sent}))
        with parts["contents"].open("wb") as contents:
            for entry in (entries[sha256] for sha256 in sent if entries[sha256].size):
                with (folder / entry.name).open("rb") as file:
                    shutil.copyfileobj(file, contents)
        name = "".join(filter(str.isprintable, folder.resolve().name))[:190]
        return upload(api, parts, f"{name}-code", project, progress, "/datasets/code")


def _own_uploads(api: Transport, sha256: str, project: str | None) -> Iterator[Json]:
    """Not registered ones, which can go stale. For a job in a project, only those that its members see."""
    own = api.items("/datasets", sha256=sha256, project=project, owner=api.get("/me")["name"])
    return (each for each in own if not each["source"])
