from fastapi import APIRouter

from paceline.plane.pools import PoolOrders, PoolReport
from paceline.spec import validate
from paceline_api.access import TheWorkerToken
from paceline_api.dependencies import Document, TheServices
from paceline_api.pool_views import PoolView
from paceline_api.views import Listing

router = APIRouter(prefix="/pools", tags=["cluster"])
for_workers = APIRouter(prefix="/pools", include_in_schema=False)


@router.get("")
def list_pools(services: TheServices) -> Listing[PoolView]:
    """The pools that have reported in the last week, with their pilots."""
    return Listing(items=list(map(PoolView.reporting, services.pools.listed())))


@for_workers.post("/reports")
def report_pool(document: Document, services: TheServices, token: TheWorkerToken) -> PoolOrders:
    """A pool's process says what it has, and is told which pilots to start and to stop."""
    return services.pools.report(validate(PoolReport, document), token.name)
