from typing import Literal

from fastapi import APIRouter

from paceline.spec import JobSpec, validate
from paceline.spec.trainers import kinds
from paceline_api.access import ADMIN_ONLY, TheCaller
from paceline_api.dependencies import Document, Paged, TheServices
from paceline_api.forms import BackupHold, PlainName
from paceline_api.openapi import document_body
from paceline_api.views import Listing, SystemView, TrainerView, WorkerView
from paceline_control.services import Services
from paceline_control.store import system
from paceline_control.store.contents import garbage
from paceline_control.store.pages import Page

router = APIRouter(tags=["cluster"])

JobSpec.model_rebuild()  # loads the installed families now, and not in several requests' threads at once


@router.get("/workers")
def list_workers(
    services: TheServices, caller: TheCaller, include: Literal["lost"] | None = None
) -> Listing[WorkerView]:
    """The workers that hold a lease, their devices, and what runs on them. `lost` adds those lost in the last day."""
    return Listing(items=listed_workers(services, caller.name, lost=bool(include)))


def listed_workers(services: Services, caller: str, lost: bool = False) -> list[WorkerView]:
    views = list(map(WorkerView.holding, services.workers.listed(caller, lost)))
    latest = system.latest_of_workers(services.database, [each.id for each in views if each.state != "lost"])
    for view in views:
        view.system = latest.get(view.id, {})
    return views


@router.get("/workers/{worker:path}/system")
def list_worker_points(worker: str, services: TheServices, window: Paged) -> Listing[SystemView]:
    """What a worker, by name or id, and its jobs used together. An item's `number` is also a cursor."""
    name, page = system.of_worker(services.database, worker, window)
    return SystemView.listing(Page([row._asdict() | {"worker": name} for row in page.items], page.next))


@router.post("/workers/{worker:path}/drain", dependencies=ADMIN_ONLY)
def drain_worker(worker: str, services: TheServices) -> WorkerView:
    """Have a worker, by name or id, checkpoint its jobs and hand them back, and give it no more."""
    return _set_draining(services, worker, True)


@router.post("/workers/{worker:path}/undrain", dependencies=ADMIN_ONLY)
def undrain_worker(worker: str, services: TheServices) -> WorkerView:
    """Give a drained worker jobs again."""
    return _set_draining(services, worker, False)


def _set_draining(services: Services, reference: str, draining: bool) -> WorkerView:
    view = WorkerView.holding(services.workers.set_draining(reference, draining))
    services.scheduler.wake()
    return view


@router.put(
    "/backups/{backup}",
    status_code=204,
    dependencies=ADMIN_ONLY,
    openapi_extra=document_body(BackupHold, {"For an hour": {"seconds": 3600}}, required=True),
)
def hold_for_backup(backup: str, document: Document, services: TheServices) -> None:
    """Delete no stored object for so long, while the database and then the objects are copied. Any name will do."""
    garbage.hold(services.database, validate(PlainName, {"name": backup}).name, validate(BackupHold, document).seconds)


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
