import logging

from fastapi import APIRouter, HTTPException

from paceline_api.dependencies import TheServices
from paceline_api.problems import DOCUMENTED

log = logging.getLogger(__name__)

router = APIRouter(tags=["health"])


@router.get("/healthz")
async def healthz() -> dict[str, str]:
    """The process is up."""
    return {"status": "ok"}


@router.get("/readyz", responses={"503": DOCUMENTED["503"]})
def readyz(services: TheServices) -> dict[str, str]:
    """The database, the broker and the object store all answer, and no disk that the service stores on is full."""
    checks = {"database": services.database.check, "broker": services.broker.check, "storage": services.storage.check}
    silent = []
    for name, check in checks.items():
        try:
            check()
        except Exception as error:
            log.warning("The %s is not ready: %s", name, error)
            silent.append(name)
    if silent:
        raise HTTPException(503, f"not answering: {', '.join(silent)}")
    if full := [name for name in ("database", "storage") if getattr(services, name).is_full()]:
        raise HTTPException(503, f"the disk is full: {', '.join(full)}")
    return {"status": "ok"} | dict.fromkeys(checks, "ok")
