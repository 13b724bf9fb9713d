from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response

from paceline.errors import NotFoundError
from paceline.spec.fields import unknown
from paceline.store.checkpoints import best_of
from paceline.store.garbage import key_of
from paceline.store.models import Checkpoint
from paceline_api.dependencies import TheCluster
from paceline_api.downloads import TAR, Stored, download, responses_of, tar_of
from paceline_api.views import CheckpointView, Listing

router = APIRouter(prefix="/jobs/{job_id}/checkpoints", tags=["checkpoints"])

Which = Annotated[str, Path(description="`latest`, `best` or a checkpoint's id.", examples=["best"])]

_BYTES = "application/octet-stream"


def _held(job_id: str, which: Which, cluster: TheCluster) -> Iterator[Checkpoint]:
    with cluster.transfers.download(job_id, which) as checkpoint:
        yield checkpoint


Held = Annotated[Checkpoint, Depends(_held)]
"""It is held until the response's last byte has gone."""


def _files(checkpoint: Checkpoint) -> dict[str, Stored]:
    return {
        name: Stored(key_of(checkpoint.prefix, name, file), file["size"]) for name, file in checkpoint.files.items()
    }


@router.get("")
def list_checkpoints(job_id: str, cluster: TheCluster) -> Listing[CheckpointView]:
    """The checkpoints that are kept, oldest first."""
    checkpoints = cluster.checkpoints.all(job_id)
    best = best_of(checkpoints)
    return Listing(items=[CheckpointView.ranked(each, each is best) for each in checkpoints])


@router.get("/{which}")
def get_checkpoint(job_id: str, which: Which, cluster: TheCluster) -> CheckpointView:
    """One checkpoint, with each file's size and SHA-256."""
    return CheckpointView.ranked(*cluster.checkpoints.find(job_id, which))


@router.get("/{which}/files/{name:text}", response_class=Response, responses=responses_of(_BYTES))
def download_file(
    checkpoint: Held,
    name: Annotated[str, Path(examples=["manifest.json"])],
    cluster: TheCluster,
    request: Request,
) -> Response:
    """One file, by its path within the checkpoint. Its `ETag` is its SHA-256."""
    if name not in (files := _files(checkpoint)):
        raise NotFoundError(unknown("file", name, files))
    return download(request, cluster.storage, [files[name]], name, checkpoint.files[name]["sha256"], _BYTES)


@router.get("/{which}/archive", response_class=Response, responses=responses_of(TAR))
def download_archive(checkpoint: Held, cluster: TheCluster, request: Request) -> Response:
    """A tar with the checkpoint's files at its top level."""
    pieces = tar_of(_files(checkpoint), checkpoint.created_at)
    name = f"{checkpoint.job_id}-step-{checkpoint.step}.tar"
    return download(request, cluster.storage, pieces, name, checkpoint.id, TAR)
