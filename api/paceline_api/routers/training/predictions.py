import codecs
import itertools
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from paceline.errors import ConflictError, ForbiddenError
from paceline.formats.files.streams import Opener
from paceline.formats.tables.predictions import BLOCK_CHARACTERS, SHOWN_COLUMNS, as_csv, first_rows, parts_among
from paceline_api.access import TheCaller
from paceline_api.dependencies import TheServices
from paceline_control.store.contents import privacy
from paceline_control.store.contents.outputs import open_stored
from paceline_control.store.models import Checkpoint

router = APIRouter(prefix="/jobs/{job_id}", tags=["predictions"])

TURN_BYTES = 1 << 24
"""One child process reads parts of about so many bytes. Its text waits on the disk, so that no client can hold it."""
_readers = threading.Semaphore(4)


class FirstPredictions(BaseModel):
    columns: list[str] = Field(description=f"The first {SHOWN_COLUMNS}.")
    column_count: int
    rows: list[list[str]] = Field(description="As text. A long cell is cut short.")
    row_count: int = Field(description="Of the rows that have been predicted so far.")


def _written(job_id: str, caller: TheCaller, services: TheServices) -> Iterator[Checkpoint]:
    if (job := services.jobs.get(job_id)).kind != "predict":
        raise ConflictError(f"{job.id} is a {job.kind} job; only a job whose spec has `predict` makes predictions")
    with services.transfers.download(job_id, "latest") as checkpoint:
        withheld = privacy.withheld(job, checkpoint.files, caller.name)
        for name in parts_among(withheld):
            raise ForbiddenError(privacy.refusal(job, withheld[name]))
        yield checkpoint


Written = Annotated[Checkpoint, Depends(_written)]


@router.get("/predictions")
def preview_predictions(
    checkpoint: Written, services: TheServices, limit: Annotated[int, Query(ge=1, le=200)] = 50
) -> FirstPredictions:
    """The first rows of a prediction job."""
    parts = parts_among(checkpoint.files)[:limit]
    with _readers:
        return FirstPredictions(**first_rows(parts, _opener(services, checkpoint), limit), row_count=checkpoint.step)


@router.get("/predictions.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def download_predictions(job_id: str, checkpoint: Written, services: TheServices) -> Response:
    """All the rows of a prediction job as one file, whatever its `format`."""
    if checkpoint.step < (rows := services.jobs.get(job_id).progress.get("total_steps") or 0):
        raise ConflictError(f"only {checkpoint.step:,} of {rows:,} rows are done; the checkpoint has those")
    blocks = _blocks(checkpoint, _opener(services, checkpoint))
    first = next(blocks, b"")  # while a failure can still be answered with a status
    headers = {"Content-Disposition": f'attachment; filename="{job_id}-predictions.csv"'}
    # Without the mark, Excel takes UTF-8 for the machine's own code page.
    return StreamingResponse(itertools.chain([codecs.BOM_UTF8 + first], blocks), 200, headers, "text/csv")


def _opener(services: TheServices, checkpoint: Checkpoint) -> Opener:
    return lambda name: open_stored(services.storage, checkpoint.files[name])


def _blocks(checkpoint: Checkpoint, open_file: Opener) -> Iterator[bytes]:
    parts = parts_among(checkpoint.files)
    ends = dict(zip(parts, itertools.accumulate(checkpoint.files[each]["size"] for each in parts), strict=True))
    for number, (_, names) in enumerate(itertools.groupby(parts, lambda each: ends[each] // TURN_BYTES)):
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as text:
            with _readers:
                as_csv(list(names), open_file, not number, text.write)
            text.seek(0)
            yield from map(str.encode, iter(partial(text.read, BLOCK_CHARACTERS), ""))
