import re
from collections.abc import Callable
from functools import partial
from typing import IO

import anyio
from fastapi import APIRouter, HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import Field, field_validator
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartParser

from paceline.errors import NO_ROOM
from paceline.formats.roles import BUILTIN_PREFIX
from paceline.spec import SpecError, validate
from paceline.spec.fields import Name, Section
from paceline_api.access import Caller, TheCaller
from paceline_api.dependencies import Document, Paged, TheServices, declared_bytes, limited
from paceline_api.forms import DatasetChanges, Hashes
from paceline_api.openapi import UPLOAD_BODY, document_body
from paceline_api.views import DatasetView, Listing
from paceline_control.services import Services
from paceline_control.store.models import Dataset, new_id

router = APIRouter(prefix="/datasets", tags=["datasets"])

MAX_FILES = 100
THREADS_A_USER = 8
"""For storing and registering. They are apart from the threads of all other routes, which a queue here would use up."""

MultiPartParser.spool_max_size = 1 << 14  # a larger file goes to the temporary folder, as an upload may have a hundred


class _Named(Section):
    name: Name
    project: Name | None = None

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


def _read_form(form: FormData) -> tuple[_Names, dict[str, IO[bytes]]]:
    uploads = [part for part in form.getlist("file") if isinstance(part, UploadFile)]
    if not uploads or len(uploads) < len(form.getlist("file")):
        raise SpecError({"file": "send one or more files as multipart/form-data; with curl, -F file=@PATH"})
    fields = {"project": form.get("project") or None} | ({"name": form["name"]} if "name" in form else {})
    names = validate(_Names, fields | {"file": [re.split(r"[/\\]", part.filename or "")[-1] for part in uploads]})
    if {".", ".."} & set(names.file):
        raise SpecError({"file": "a file needs a name"})
    if repeated := {name for name in names.file if names.file.count(name) > 1}:
        raise SpecError({"file": f'two files are called "{min(repeated)}"'})
    return names, {name: part.file for name, part in zip(names.file, uploads, strict=True)}


@router.post("", status_code=201, openapi_extra=UPLOAD_BODY)
async def upload_dataset(request: Request, services: TheServices, caller: TheCaller) -> DatasetView:
    """Store one or more files as a dataset. A name used again makes a new version."""
    return await _receive(request, services, caller, services.datasets.add)


@router.post("/code", status_code=201, openapi_extra=UPLOAD_BODY)
async def upload_code(request: Request, services: TheServices, caller: TheCaller) -> DatasetView:
    """Store a code folder, from two files.

    `listing.json` has `files`, each with `name`, `size`, `sha256` and `executable`, and `sent`, a list of hashes.
    `contents` has the bytes of those files, one after another. Files that you have stored before need not be sent.
    """
    return await _receive(request, services, caller, services.datasets.add_code)


@router.post("/code/missing", openapi_extra=document_body(Hashes, {"One file": {"sha256": ["0" * 64]}}, required=True))
def missing_code(document: Document, services: TheServices, caller: TheCaller) -> Hashes:
    """Those of these files that none of your code folders has."""
    hashes = validate(Hashes, document).sha256
    known = services.datasets.code_keys(caller.name, hashes)
    return Hashes(sha256=[each for each in hashes if each not in known])


async def _receive(request: Request, services: Services, caller: Caller, create: Callable[..., Dataset]) -> DatasetView:
    upload_id, reserved = new_id("ds"), 0

    async def reserve(size: int, spare: int) -> None:
        nonlocal reserved
        reserved = await run_in_threadpool(services.transfers.reserve, upload_id, caller.name, size, spare)

    async def grow(received: int) -> None:
        if received > reserved:  # a body of unknown length reserves a little ahead of itself
            await reserve(received, received // 8)

    body = limited(request, services.settings.max_upload_bytes, "an upload", grow)
    try:
        await reserve(declared_bytes(request), 0)
        async with body.form(max_files=MAX_FILES, max_fields=10) as form:
            names, files = _read_form(form)
            create = partial(create, caller.name, names.name, files, upload_id, names.project)
            stored = await _in_own_thread(request, caller.name, create)
        if await request.is_disconnected():  # whoever gave up waiting takes it that nothing was stored
            await run_in_threadpool(services.datasets.delete, caller.name, stored.id)
        return stored
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise HTTPException(507, f"the API's temporary folder cannot take this upload: {error.strerror}") from None
    finally:
        await run_in_threadpool(services.transfers.release, upload_id)


@router.post("/register", status_code=201, openapi_extra={"requestBody": _REGISTRATION})
async def register_dataset(
    document: Document, request: Request, services: TheServices, caller: TheCaller
) -> DatasetView:
    """Make a dataset of files where they lie, within PACELINE_DATA_ROOTS. It is pinned by their hashes."""
    given = validate(Registration, document)
    create = partial(services.datasets.register, caller.name, given.name, given.source, given.project)
    return await _in_own_thread(request, caller.name, create)


async def _in_own_thread(request: Request, owner: str, create: Callable[[], Dataset]) -> DatasetView:
    threads = request.app.state.dataset_threads.setdefault(owner, anyio.CapacityLimiter(THREADS_A_USER))
    return DatasetView.of(await anyio.to_thread.run_sync(create, limiter=threads))


@router.get("")
def list_datasets(
    services: TheServices,
    caller: TheCaller,
    window: Paged,
    name: str | None = None,
    sha256: str | None = None,
    owner: str | None = None,
    project: str | None = None,
) -> Listing[DatasetView]:
    """Datasets, newest first."""
    return DatasetView.listing(
        services.datasets.page(caller.name, window, name=name, sha256=sha256, owner=owner, project=project)
    )


@router.get("/{dataset_id:text}")
def get_dataset(dataset_id: str, services: TheServices, caller: TheCaller) -> DatasetView:
    """A dataset, by its id; or the newest version, by its name."""
    return DatasetView.of(services.datasets.get(caller.name, dataset_id))


@router.patch(
    "/{dataset_id:text}", openapi_extra=document_body(DatasetChanges, {"Share": {"project": "churn"}}, required=True)
)
def change_dataset(dataset_id: str, document: Document, services: TheServices, caller: TheCaller) -> DatasetView:
    """Put one version of a dataset into a project, or make it private."""
    return DatasetView.of(services.datasets.move(caller.name, dataset_id, validate(DatasetChanges, document).project))


@router.delete("/{dataset_id:text}", status_code=204)
def delete_dataset(dataset_id: str, services: TheServices, caller: TheCaller) -> None:
    """Remove one version of a dataset, unless a job that has not ended uses it."""
    services.datasets.delete(caller.name, dataset_id)
    services.janitor.wake()
