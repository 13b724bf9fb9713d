from collections.abc import Mapping

from fastapi import APIRouter, Request, Response
from starlette.convertors import StringConvertor, register_url_convertor

from paceline.errors import ConflictError
from paceline.formats.checkpoint import MAX_FILES
from paceline.formats.files.archives import is_junk
from paceline.formats.files.ranged import as_listed, changed
from paceline_api.access import TheCaller
from paceline_api.dependencies import TheServices
from paceline_api.downloads import TAR, Stored, download, responses_of, tar_of
from paceline_api.views import Listing, View
from paceline_control.services import Services
from paceline_control.storage import Storage
from paceline_control.store.contents.datasets import is_versioned
from paceline_control.store.models import Dataset, Json


class _DatasetId(StringConvertor):
    """These routes take no name, as a name may itself end in /archive."""

    regex = "ds-[0-9a-f]{12}"


register_url_convertor("dataset", _DatasetId())
router = APIRouter(prefix="/datasets/{dataset_id:dataset}", tags=["datasets"])


class DatasetFileView(View):
    name: str
    size: int
    sha256: str | None = None
    executable: bool = False


def _files(services: Services, dataset: Dataset) -> Mapping[str, Json]:
    if dataset.file_count > MAX_FILES:
        raise ConflictError(f"a download may have {MAX_FILES:,} files; copy this dataset from {dataset.source}")
    files = services.datasets.objects(dataset)
    if dataset.source and is_versioned(dataset):  # now, as a download that has begun cannot say why it breaks off
        with as_listed(dataset.source):
            listed = Storage(dataset.source, create=False).files(skip=is_junk)
            found = {each.name: each.version for each in listed if each.name in files}
        for name in (name for name, file in files.items() if found.get(name) != file["version"]):
            raise changed(f"{dataset.source}/{name}", is_gone=name not in found)
    return files


@router.get("/files")
def list_dataset_files(dataset_id: str, services: TheServices, caller: TheCaller) -> Listing[DatasetFileView]:
    """All of a dataset's files. The dataset itself shows only the first hundred."""
    files = _files(services, services.datasets.get(caller.name, dataset_id))
    return Listing(items=list(map(DatasetFileView.of, files.values())))


@router.get("/archive", response_class=Response, responses=responses_of(TAR))
def download_dataset(dataset_id: str, services: TheServices, caller: TheCaller, request: Request) -> Response:
    """A tar of a dataset's or a code folder's files. Those of a registered dataset must be as they were then."""
    files = _files(services, dataset := services.datasets.get(caller.name, dataset_id))
    stored = {name: Stored(file["key"], file["size"], version=file.get("version")) for name, file in files.items()}
    executable = {name for name, file in files.items() if file.get("executable")}
    pieces = tar_of(stored, dataset.created_at, executable=executable)
    storage = Storage(dataset.source, create=False) if dataset.source else services.storage
    return download(request, storage, pieces, f"{dataset.id}.tar", dataset.id, TAR)
