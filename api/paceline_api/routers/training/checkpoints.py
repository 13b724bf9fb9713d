import posixpath
from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response

from paceline.errors import ForbiddenError, NotFoundError, unknown
from paceline.formats.lineage import LINEAGE, Lineage
from paceline.plane.retention import best_of
from paceline_api.access import TheCaller
from paceline_api.dependencies import TheServices
from paceline_api.downloads import TAR, Piece, Stored, download, responses_of, tar_of
from paceline_api.views import CheckpointView, Listing
from paceline_control.store.contents import privacy
from paceline_control.store.models import Checkpoint, Job

router = APIRouter(prefix="/jobs/{job_id}/checkpoints", tags=["checkpoints"])

Which = Annotated[str, Path(description="`latest`, `best` or a checkpoint's id.", examples=["best"])]

_BYTES = "application/octet-stream"
_MOST_SUGGESTED = 1000


def _held(job_id: str, which: Which, services: TheServices) -> Iterator[Checkpoint]:
    with services.transfers.download(job_id, which) as checkpoint:
        yield checkpoint


Held = Annotated[Checkpoint, Depends(_held)]
"""It is held until the response's last byte has gone."""


def _job(job_id: str, services: TheServices) -> Job:
    return services.jobs.get(job_id)


TheJob = Annotated[Job, Depends(_job)]


def _stored(checkpoint: Checkpoint, name: str) -> Stored:
    file = checkpoint.files[name]
    return Stored(file["key"], file["size"], file.get("offset", 0))


def _links(checkpoint: Checkpoint, withheld: dict[str, str]) -> dict[str, str]:
    """Those that lead to a folder of the download. A link to a file is listed as that file."""
    links = (checkpoint.details or {}).get("links", {})
    folders = {"."}
    for name in checkpoint.files.keys() - withheld.keys() if links else ():
        while (name := posixpath.dirname(name)) and name not in folders:
            folders.add(name)
    targets = {name: posixpath.normpath(posixpath.join(posixpath.dirname(name), to)) for name, to in links.items()}
    taken = checkpoint.files.keys() | folders
    return {name: links[name] for name, target in sorted(targets.items()) if target in folders and name not in taken}


def _view(checkpoint: Checkpoint, best: bool, job: Job, reader: str) -> CheckpointView:
    view, withheld = CheckpointView.ranked(checkpoint, best), privacy.withheld(job, checkpoint.files, reader)
    files = {name: file for name, file in view.files.items() if name not in withheld}
    return view.model_copy(
        update={"files": files, "links": _links(checkpoint, withheld), "withheld": sorted(withheld.values())}
    )


@router.get("")
def list_checkpoints(job: TheJob, caller: TheCaller, services: TheServices) -> Listing[CheckpointView]:
    """The checkpoints that are kept, oldest first."""
    checkpoints = services.checkpoints.all(job.id)
    best = best_of(checkpoints)
    return Listing(items=[_view(each, each is best, job, caller.name) for each in checkpoints])


@router.get("/{which}")
def get_checkpoint(job: TheJob, which: Which, caller: TheCaller, services: TheServices) -> CheckpointView:
    """One checkpoint, with each file's size and SHA-256."""
    return _view(*services.checkpoints.find(job.id, which), job, caller.name)


@router.get("/{which}/files/{name:text}", response_class=Response, responses=responses_of(_BYTES))
def download_file(
    checkpoint: Held,
    name: Annotated[str, Path(examples=["manifest.json"])],
    job: TheJob,
    caller: TheCaller,
    services: TheServices,
    request: Request,
) -> Response:
    """One file, by its path within the checkpoint. Its `ETag` is its SHA-256."""
    files, withheld = checkpoint.files, privacy.withheld(job, checkpoint.files, caller.name)
    if withheld.get(name) == name:
        raise ForbiddenError(privacy.refusal(job, name))
    if name not in files or name in withheld:
        raise NotFoundError(unknown("file", name, [each for each in files if each not in withheld][:_MOST_SUGGESTED]))
    return download(request, services.storage, [_stored(checkpoint, name)], name, files[name]["sha256"], _BYTES)


@router.get("/{which}/archive", response_class=Response, responses=responses_of(TAR))
def download_archive(
    checkpoint: Held, job: TheJob, caller: TheCaller, services: TheServices, request: Request
) -> Response:
    """A tar with the checkpoint's files at its top level, but for those that are `withheld` from you."""
    withheld = privacy.withheld(job, checkpoint.files, caller.name)
    files = [(name, _stored(checkpoint, name)) for name in checkpoint.files if name not in withheld]
    if any("pack" in file for file in checkpoint.files.values()):  # so that each pack is read once
        files.sort(key=lambda each: (each[1].key, each[1].offset))
    members: dict[str, Piece] = dict(files)
    if job.kind == "script" and checkpoint.lineage:
        members.setdefault(LINEAGE, Lineage(**checkpoint.lineage).as_file())
    pieces = tar_of(members, checkpoint.created_at, _links(checkpoint, withheld))
    name = f"{checkpoint.job_id}-step-{checkpoint.step}.tar"
    return download(request, services.storage, pieces, name, checkpoint.id + ("-shared" if withheld else ""), TAR)
