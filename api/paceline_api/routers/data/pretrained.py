from fastapi import APIRouter, Request, Response

from paceline.formats.files.digests import dataset_sha256
from paceline_api.access import TheCaller
from paceline_api.dependencies import TheServices
from paceline_api.downloads import TAR, Stored, download, responses_of, tar_of

router = APIRouter(prefix="/jobs/{job_id}/base", tags=["checkpoints"])


@router.get("", response_class=Response, responses=responses_of(TAR))
def download_base(job_id: str, caller: TheCaller, services: TheServices, request: Request) -> Response:
    """A tar of the pretrained model that the job began from. A LoRA or frozen checkpoint needs its weights.

    If a built-in trainer made that model, it is that job's checkpoint, with any base of its own in the folder `base`.
    """
    files, time = services.datasets.base_of(job_id, caller.name)
    stored = {name: Stored(file["key"], file["size"], file.get("offset", 0)) for name, file in files.items()}
    tag = dataset_sha256({name: file["sha256"] for name, file in files.items()})
    return download(request, services.storage, tar_of(stored, time), f"{job_id}-base.tar", tag, TAR)
