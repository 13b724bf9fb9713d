"""Puts the routes together."""

import threading

from fastapi import APIRouter, Depends, FastAPI
from fastapi_offline import FastAPIOffline

from paceline import __version__
from paceline_api import dashboard, openapi, problems
from paceline_api.access import guard, worker_guard
from paceline_api.addresses import CheckedNames
from paceline_api.following import Followers
from paceline_api.observing import Observed, RequestMetrics
from paceline_api.routers.data import archives, datasets, lineage, models, pretrained
from paceline_api.routers.fleet import cluster, health, monitoring, plane, pools, worker_tokens
from paceline_api.routers.people import channels, projects, secrets, usage, users
from paceline_api.routers.training import (
    artifacts,
    chains,
    checkpoints,
    history,
    inside,
    jobs,
    overview,
    predictions,
    specs,
    streams,
    sweeps,
)
from paceline_api.streaming import Streams
from paceline_control.services import Services

DESCRIPTION = """Post a job spec, poll the job, and download its checkpoint.

To try the routes here, press **Authorize** and give the token. `paceline up` keeps it in the file `token` of its home.
"""


def create_app(backend: Services, token: str) -> FastAPI:
    app = FastAPIOffline(title="Paceline", version=__version__, description=DESCRIPTION, redoc_url=None)
    app.state.services, app.state.token, app.state.closing = backend, token, threading.Event()
    app.state.followers = Followers(backend, app.state.closing)
    app.state.streams = Streams(backend.feed)
    app.state.switchboard = plane.Switchboard(backend)
    app.state.lobby = inside.Lobby()
    app.state.requests = RequestMetrics()
    app.state.dataset_threads = {}
    app.add_middleware(CheckedNames)
    app.add_middleware(Observed, metrics=app.state.requests)
    problems.install(app)
    app.include_router(plane.heartbeats, prefix="/v1")  # first, as routes are tried in turn
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(guard)], responses=problems.DOCUMENTED)
    of_jobs = (jobs, chains, specs, history, streams, inside, artifacts, checkpoints, predictions, pretrained)
    of_data = (archives, datasets, models, lineage)  # a dataset's name may be any text, so archives come first
    of_the_rest = (secrets, projects, channels, cluster, pools, users, usage, worker_tokens)
    for module in (*of_jobs, sweeps, overview, *of_data, *of_the_rest):
        v1.include_router(module.router)
    app.include_router(v1)
    for_workers = APIRouter(prefix="/v1", dependencies=[Depends(worker_guard)], responses=problems.DOCUMENTED)
    for_workers.include_router(plane.router)
    for_workers.include_router(pools.for_workers)
    app.include_router(for_workers)
    app.include_router(health.router)
    app.include_router(monitoring.router)
    openapi.complete(app)
    dashboard.mount(app)
    return app
