import re
from typing import IO

from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import Field, field_validator
from starlette.datastructures import FormData, UploadFile

from paceline.errors import NO_ROOM
from paceline.formats.roles import BUILTIN_PREFIX
from paceline.spec import SpecError, validate
from paceline.spec.fields import Name, Section
from paceline.store.quotas import no_room_for_upload
from paceline_api.access import TheCaller
from paceline_api.dependencies import Document, Paged, TheCluster, limited
from paceline_api.openapi import UPLOAD_BODY
from paceline_api.views import DatasetView, Listing

router = APIRouter(prefix="/datasets", tags=["datasets"])

MAX_FILES = 100
FORM_BYTES = 1 << 17
"""More than a form can hold beside its files' own bytes."""


class _Named(Section):
    name: Name

    @field_validator("name")
    @classmethod
    def _not_reserved(cls, name: str) -> str:
        if name.lower().startswith(BUILTIN_PREFIX) or re.fullmatch(r"ds-[0-9a-f]{12}", name):
            raise ValueError("would be taken for a built-in dataset, or for an id")
        return name


class _Names(_Named):
    file: list[Name]


class Registration(_Named):
    source: str = Field(max_length=4000, description="A folder that the API and the workers see, or an s3:// prefix.")


_REGISTRATION = {"required": True, "content": {"application/json": {"schema": Registration.model_json_schema()}}}


def _read_form(form: FormData) -> tuple[str, dict[str, IO[bytes]]]:
    uploads = [part for part in form.getlist("file") if isinstance(part, UploadFile)]
    if not uploads or len(uploads) < len(form.getlist("file")):
        raise SpecError({"file": "send one or more files as multipart/form-data; with curl, -F file=@PATH"})
    fields = {"name": form["name"]} if "name" in form else {}
    names = validate(_Names, fields | {"file": [re.split(r"[/\\]", part.filename or "")[-1] for part in uploads]})
    if {".", ".."} & set(names.file):
        raise SpecError({"file": "a file needs a name"})
    if repeated := {name for name in names.file if names.file.count(name) > 1}:
        raise SpecError({"file": f'two files are called "{min(repeated)}"'})
    return names.name, {name: part.file for name, part in zip(names.file, uploads, strict=True)}


@router.post("", status_code=201, openapi_extra=UPLOAD_BODY)
async def upload_dataset(request: Request, cluster: TheCluster, caller: TheCaller) -> DatasetView:
    """Store one or more files as a dataset. A name used again makes a new version."""
    request = limited(request, cluster.settings.max_upload_bytes, "an upload")
    user, room = await run_in_threadpool(cluster.users.room, caller.name)
    if room is not None:
        request = limited(request, max(room, 0) + FORM_BYTES, no_room_for_upload(user, room))
    try:
        # The parser spools each file to the temporary folder, so memory does not grow with its size.
        async with request.form(max_files=MAX_FILES, max_fields=10) as form:
            return DatasetView.of(await run_in_threadpool(cluster.datasets.add, caller.name, *_read_form(form)))
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise HTTPException(507, f"the API's temporary folder cannot take this upload: {error.strerror}") from None


@router.post("/register", status_code=201, openapi_extra={"requestBody": _REGISTRATION})
def register_dataset(document: Document, cluster: TheCluster, caller: TheCaller) -> DatasetView:
    """Make a dataset of files where they lie, within PACELINE_DATA_ROOTS. It is pinned by their hashes."""
    given = validate(Registration, document)
    return DatasetView.of(cluster.datasets.register(caller.name, given.name, given.source))


@router.get("")
def list_datasets(
    cluster: TheCluster,
    caller: TheCaller,
    window: Paged,
    name: str | None = None,
    sha256: str | None = None,
    owner: str | None = None,
) -> Listing[DatasetView]:
    """Datasets, newest first."""
    return DatasetView.listing(cluster.datasets.page(caller.name, window, name=name, sha256=sha256, owner=owner))


@router.get("/{dataset_id:text}")
def get_dataset(dataset_id: str, cluster: TheCluster, caller: TheCaller) -> DatasetView:
    """A dataset, by its id; or the newest version, by its name."""
    return DatasetView.of(cluster.datasets.get(caller.name, dataset_id))


@router.delete("/{dataset_id:text}", status_code=204)
def delete_dataset(dataset_id: str, cluster: TheCluster, caller: TheCaller) -> None:
    """Remove one version of a dataset, unless a job that has not ended uses it."""
    cluster.datasets.delete(caller.name, dataset_id)
    cluster.janitor.wake()
