from fastapi import APIRouter, Request, Response

from paceline_api.dependencies import TheServices
from paceline_api.downloads import TAR, Stored, download, responses_of, tar_of

router = APIRouter(prefix="/jobs/{job_id}/base", tags=["checkpoints"])


@router.get("", response_class=Response, responses=responses_of(TAR))
def download_base(job_id: str, services: TheServices, request: Request) -> Response:
    """A tar of the pretrained model that the job began from. A LoRA or frozen checkpoint needs its weights."""
    dataset = services.datasets.base_of(job_id)
    files = {name: Stored(file["key"], file["size"]) for name, file in services.datasets.objects(dataset).items()}
    pieces = tar_of(files, dataset.created_at)
    return download(request, services.storage, pieces, f"{job_id}-base.tar", dataset.sha256, TAR)
