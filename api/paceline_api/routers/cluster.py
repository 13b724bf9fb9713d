from fastapi import APIRouter

from paceline.cluster import Cluster
from paceline.spec import JobSpec
from paceline.spec.trainers import kinds
from paceline.store.users import ADMIN
from paceline_api.access import ADMIN_ONLY, TheCaller
from paceline_api.dependencies import TheCluster
from paceline_api.views import Listing, TrainerView, WorkerView

router = APIRouter(tags=["cluster"])

JobSpec.model_rebuild()  # loads the installed families now, and not in several requests' threads at once


@router.get("/workers")
def list_workers(cluster: TheCluster, caller: TheCaller) -> Listing[WorkerView]:
    """The workers that hold a lease, their devices, and what runs on them."""
    return Listing(items=[WorkerView.holding(*each, caller.name) for each in cluster.workers.alive()])


@router.post("/workers/{worker:path}/drain", dependencies=ADMIN_ONLY)
def drain_worker(worker: str, cluster: TheCluster) -> WorkerView:
    """Have a worker, by name or id, checkpoint its jobs and hand them back, and give it no more."""
    return _set_draining(cluster, worker, True)


@router.post("/workers/{worker:path}/undrain", dependencies=ADMIN_ONLY)
def undrain_worker(worker: str, cluster: TheCluster) -> WorkerView:
    """Give a drained worker jobs again."""
    return _set_draining(cluster, worker, False)


def _set_draining(cluster: Cluster, reference: str, draining: bool) -> WorkerView:
    view = WorkerView.holding(*cluster.workers.set_draining(reference, draining), ADMIN)
    cluster.scheduler.wake()
    return view


@router.get("/trainers")
def list_trainers() -> Listing[TrainerView]:
    """Each kind of trainer, with the JSON Schema of its options."""
    return Listing(
        items=[
            TrainerView(
                kind=kind,
                description=spec.__doc__ or "",
                parts=list(spec.part_names),
                json_schema=spec.model_json_schema(),
            )
            for kind, spec in kinds().items()
        ]
    )
