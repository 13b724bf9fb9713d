from fastapi import APIRouter

from paceline.spec import KINDS
from paceline_api.dependencies import TheCluster
from paceline_api.views import Listing, TrainerView, WorkerView

router = APIRouter(tags=["cluster"])


@router.get("/workers")
def list_workers(cluster: TheCluster) -> Listing[WorkerView]:
    """The workers that hold a lease, their devices, and what runs on them."""
    return Listing(items=[WorkerView.holding(*each) for each in cluster.workers.alive()])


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
            for kind, spec in KINDS.items()
        ]
    )
