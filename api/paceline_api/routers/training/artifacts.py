from typing import Annotated, Any

from fastapi import APIRouter, Path, Response

from paceline.errors import NotFoundError, unknown
from paceline.formats.artifacts.rendering import render
from paceline.formats.figures import COMPLETIONS, CURVES, FIGURE, Curves, files_of
from paceline_api.dependencies import Paged, TheServices
from paceline_api.views import ArtifactView, Listing, StepView
from paceline_control.store.pages import Page

router = APIRouter(prefix="/jobs/{job_id}", tags=["artifacts"])

_FILES: dict[int | str, dict[str, Any]] = {
    200: {"content": {media_type: {} for media_type in (files_of("any", True) | files_of(COMPLETIONS)).values()}}
}


@router.get("/steps")
def list_steps(job_id: str, services: TheServices, window: Paged) -> Listing[StepView]:
    """Loss, rate and gradient norm by step, in up to 1,024 points. Each is the mean since the point before."""
    figure = services.jobs.figure(job_id, CURVES)
    curves = Curves(**figure.data) if figure else Curves(steps=[], values={})
    points = [
        StepView(step=step, values={name: each[at] for name, each in curves.values.items() if each[at] is not None})
        for at, step in enumerate(curves.steps)
        if step > (window.cursor or 0)
    ]
    shown = points[: window.limit]
    return StepView.listing(Page(shown, shown[-1].step if len(shown) < len(points) else None))


@router.get("/artifacts")
def list_artifacts(job_id: str, services: TheServices) -> Listing[ArtifactView]:
    """The job's plots, each also as data."""
    return Listing(
        items=[
            ArtifactView(name=name, media_type=media_type, step=figure.step, created_at=figure.created_at)
            for figure in services.jobs.figures(job_id)
            for name, media_type in files_of(figure.name).items()
        ]
    )


@router.get("/artifacts/{name}", response_class=Response, responses=_FILES)
def download_artifact(
    job_id: str, name: Annotated[str, Path(examples=["curves.png"])], services: TheServices
) -> Response:
    """One plot, drawn now, or its data. Each .png that is listed can also be had as .svg."""
    figure = services.jobs.figure(job_id, name.rpartition(".")[0])
    if not figure or name not in (files := files_of(figure.name, with_svg=True)):
        raise NotFoundError(unknown("artifact", name, [each.name for each in list_artifacts(job_id, services).items]))
    return Response(render(name, figure.step, FIGURE.validate_python(figure.data)), media_type=files[name])
