"""The process that downloads a model from the hub. It alone gets the job's token, and the worker can kill it."""

import sys
from pathlib import Path

from pydantic import BaseModel


class DownloadRequest(BaseModel):
    reference: str
    token: str | bool | None
    folder: Path
    stored: list[str]
    """The commits that the service has already, as ID@COMMIT."""
    max_bytes: int


class DownloadResult(BaseModel):
    reference: str = ""
    files: dict[str, Path] = {}
    fault: str | None = None
    may_pass: bool = False
    reset_seconds: int | None = None


def _classes_of_transformers() -> list[str]:
    import transformers

    return dir(transformers)


def _download(request: DownloadRequest) -> DownloadResult:
    from paceline.formats.pretrained import PretrainedError
    from paceline.hub import HubDownError, HubModel

    model = HubModel(request.reference, request.token, request.folder)
    try:
        names = model.pin()
        if model.reference in request.stored:
            return DownloadResult(reference=model.reference)
        if (size := model.size(names)) > request.max_bytes:
            limits = "PACELINE_MAX_UPLOAD_BYTES and your quota leave room for"
            raise PretrainedError(f"{request.reference} has {size:,} bytes, and {limits} {request.max_bytes:,}")
        return DownloadResult(reference=model.reference, files=model.download(names, _classes_of_transformers))
    except HubDownError as error:
        return DownloadResult(fault=str(error), may_pass=True, reset_seconds=error.reset_seconds)
    except PretrainedError as error:
        return DownloadResult(fault=str(error))


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(_download(DownloadRequest.model_validate_json(sys.stdin.read())).model_dump_json())
