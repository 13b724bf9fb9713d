"""Puts the routes together."""

import threading

from fastapi import APIRouter, Depends, FastAPI
from fastapi.responses import RedirectResponse
from fastapi_offline import FastAPIOffline

from paceline import __version__
from paceline.cluster import Cluster
from paceline_api import openapi, problems
from paceline_api.dependencies import guard
from paceline_api.routers import artifacts, checkpoints, cluster, datasets, health, history, jobs

DESCRIPTION = """Post a job spec, poll the job, and download its checkpoint.

To try the routes here, press **Authorize** and give the token. `paceline up` keeps it in the file `token` of its home.
"""


def create_app(backend: Cluster, token: str) -> FastAPI:
    app = FastAPIOffline(title="Paceline", version=__version__, description=DESCRIPTION, redoc_url=None)
    app.state.cluster, app.state.token, app.state.closing = backend, token, threading.Event()
    problems.install(app)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(guard)], responses=problems.DOCUMENTED)
    for module in (jobs, history, artifacts, checkpoints, datasets, cluster):
        v1.include_router(module.router)
    app.include_router(v1)
    app.include_router(health.router)
    app.add_api_route("/", lambda: RedirectResponse("docs"), include_in_schema=False)
    openapi.complete(app)
    return app
