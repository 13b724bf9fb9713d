"""What would keep a valid spec from being accepted or from starting, as things stand now."""

from collections import Counter

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.errors import LimitError, NoRoomError
from paceline.spec import WorkloadSpec
from paceline_control.store.accounts import quotas
from paceline_control.store.accounts.users import find_user
from paceline_control.store.database import Database, now
from paceline_control.store.models import Worker
from paceline_control.store.queue.jobs import Jobs


def warnings_for(database: Database, jobs: Jobs, owner: str, stored: WorkloadSpec) -> list[str]:
    with database.read() as session:
        found = _too_large(session, stored)
        try:
            jobs.check_queue(session)
            quotas.admit_job(session, find_user(session, owner))
        except (LimitError, NoRoomError) as error:
            found.insert(0, f"It would be refused now: {error}.")
        return found


def _too_large(session: Session, spec: WorkloadSpec) -> list[str]:
    wanted, pools = spec.resources, Counter[str]()
    for worker in session.scalars(select(Worker).where(~Worker.retired, Worker.lease_until > now(session))):
        if wanted.accelerator in ("auto", worker.accelerator) and not worker.draining:
            each = worker.device_platforms or [worker.platform] * worker.devices
            pools.update(platform for index, platform in enumerate(each) if str(index) not in worker.faulty_devices)
    if (most := max(pools.values(), default=0)) >= wanted.fewest:
        return []
    kind = "" if wanted.accelerator == "auto" else f"{wanted.accelerator} "
    if not most:
        other = ", or change resources.accelerator" if kind else ""
        return [f"It would wait, as no worker offers a {kind}device. Connect or undrain one{other}."]
    advice = f"Set resources.{'min_' * bool(wanted.min_devices)}devices to {most} or fewer, or connect more workers."
    return [f"It would wait, as it needs {wanted.fewest} {kind}devices and the most available is {most}. {advice}"]
