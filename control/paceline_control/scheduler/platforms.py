"""A platform is a model of device with a version of torch. A job keeps its bits only while it stays on one."""

from collections import Counter
from collections.abc import Sequence

from sqlalchemy import ColumnElement, case, exists, select
from sqlalchemy.orm import Session

from paceline_control.store.models import Checkpoint, Drain, Job, Worker

RETURN_SECONDS = 30.0
"""For so long after a worker has left or its lease has lapsed, it may only be restarting."""

OWN_PLATFORM: ColumnElement[str | None] = case(
    (Job.exact & exists().where(Checkpoint.job_id == Job.id), Job.platform), else_=None
)
"""None for a job that has nothing to lose by a move."""


def platform_of(worker: Worker, devices: Sequence[int]) -> str:
    """Of a job's devices. One that has none goes by the worker's first."""
    return worker.device_platforms[min(devices, default=0)] if worker.device_platforms else worker.platform


def sound_devices(worker: Worker) -> dict[str, list[int]]:
    """Those that are in service, by platform."""
    found: dict[str, list[int]] = {}
    for device in (each for each in range(worker.devices) if str(each) not in worker.faulty_devices):
        found.setdefault(platform_of(worker, [device]), []).append(device)
    return found


def expected_back(session: Session, time: float, usable: dict[str, Worker]) -> Counter[str]:
    """By platform, the devices of workers that take no jobs and may be restarting.

    A worker that an operator has drained is not among them: it may stay so for good.
    """
    recent = case((Worker.retired, Worker.seen_at), else_=Worker.lease_until) > time - RETURN_SECONDS
    away = session.scalars(select(Worker).where(recent, Worker.id.not_in(usable)).order_by(Worker.seen_at))
    if not (last_lives := {worker.identity or worker.name: worker for worker in away}):
        return Counter()
    settled = {*session.scalars(select(Drain.identity)), *(each.identity or each.name for each in usable.values())}
    devices: Counter[str] = Counter()
    for identity in last_lives.keys() - settled:
        devices.update({platform: len(each) for platform, each in sound_devices(last_lives[identity]).items()})
    return devices
