"""What each user uses, and the checks against that user's limits."""

from dataclasses import dataclass

from pydantic import ByteSize
from sqlalchemy import case, exists, func, select, union
from sqlalchemy.orm import Session

from paceline.errors import LimitError, NoRoomError
from paceline.spec import SpecError
from paceline.spec.workload import WorkloadSpec
from paceline.states import State
from paceline_control.store.database import one_at_a_time
from paceline_control.store.models import Checkpoint, CodeFile, Dataset, Input, Job, Transfer, User

ADMIN = "admin"
"""The user whose token is PACELINE_TOKEN. It has a row, to own things and to take turns, but no limits."""

_HIGHEST = (
    select(func.coalesce(User.limits["priority"].as_integer(), 0)).where(User.name == Job.owner).scalar_subquery()
)
PRIORITY = case(
    ((Job.priority <= 0) | (Job.owner == ADMIN), Job.priority), (Job.priority > _HIGHEST, _HIGHEST), else_=Job.priority
)
"""What a job is scheduled with: its own priority, up to its owner's present limit. With no limit set, that is 0."""


@dataclass(frozen=True)
class Usage:
    devices: int
    queued_jobs: int
    stored_bytes: int


def usage(session: Session, owner: str) -> Usage:
    holding = (Job.owner == owner, Job.state.in_([State.RUNNING, State.STOPPING]))
    devices = int(session.scalar(select(func.sum(Job.ranks)).where(*holding)) or 0)
    return Usage(devices, _queued_jobs(session, owner), stored_bytes(session, owner))


def stored_bytes(session: Session, owner: str) -> int:
    """Of all that a user stores, and of the uploads that are still arriving."""
    arriving = select(func.sum(Transfer.size)).where(Transfer.owner == owner, Transfer.job_id.is_(None))
    return _bytes_at_rest(session, owner) + int(session.scalar(arriving) or 0)


def _bytes_at_rest(session: Session, owner: str) -> int:
    """Of datasets, of jobs, and of dropped checkpoints that are kept only for a warm start or a download."""
    uploads = select(func.sum(Dataset.size)).where(Dataset.owner == owner, Dataset.source.is_(None), ~Dataset.by_hash)
    code = select(func.sum(CodeFile.size)).where(CodeFile.owner == owner)
    jobs = select(func.sum(Job.stored_bytes)).where(Job.owner == owner)
    pins = union(
        select(Input.checkpoint_id, Input.size).where(Input.owner == owner, Input.checkpoint_id.is_not(None)),
        select(Transfer.id, Transfer.size).where(Transfer.owner == owner, Transfer.job_id.is_not(None)),
    ).subquery()
    dropped = select(func.sum(pins.c.size)).where(~exists().where(Checkpoint.id == pins.c.checkpoint_id))
    return sum(int(session.scalar(each) or 0) for each in (uploads, code, jobs, dropped))


def check_spec(user: User, spec: WorkloadSpec) -> None:
    fewest = "resources.min_devices" if spec.resources.min_devices else "resources.devices"
    asked = {fewest: ("devices", spec.resources.fewest), "priority": ("priority", spec.priority)}
    if problems := {
        field: f"is {value}, above {_limit(user, name)}"
        for field, (name, value) in asked.items()
        if value > user.limits.get(name, value)
    }:
        raise SpecError(problems)


def priority_note(user: User, spec: WorkloadSpec) -> str | None:
    """What to tell a user whose job will not get the `PRIORITY` that it asks for."""
    if spec.priority <= 0 or user.name == ADMIN or "priority" in user.limits:
        return None
    remedy = "the administrator allows more with `paceline users limit --priority`"
    return f"Its priority of {spec.priority} counts as 0, until {remedy}."


def admit_job(session: Session, user: User) -> None:
    """Refuse one more queued job, if there is no room for it. The caller takes no other lock after this."""
    if "queued_jobs" in user.limits:
        one_at_a_time(session, f"user {user.name}")
        if _queued_jobs(session, user.name) >= user.limits["queued_jobs"]:
            raise LimitError(f"one more job would pass {_limit(user, 'queued_jobs')}; wait for a job to start")
    if fault := out_of_room(session, user):
        raise NoRoomError(f"{fault}; delete jobs or datasets")


def admit_upload(session: Session, user: User, size: int) -> None:
    if size and (room := room_for_uploads(session, user)) is not None and size > room:
        raise no_room_for_upload(user, room)


def no_room_for_upload(user: User, room: int, arriving: int = 0) -> NoRoomError:
    left = f"which leaves {_bytes(max(room - arriving, 0))}"
    left += f" beside {_bytes(arriving)} of uploads in progress" if arriving else ""
    return NoRoomError(f"this upload would pass {_limit(user, 'stored_bytes')}, {left}; delete jobs or datasets")


def room_for_uploads(session: Session, user: User) -> int | None:
    """What the uploads in progress have to share."""
    limit = user.limits.get("stored_bytes")
    return None if limit is None else int(limit) - _bytes_at_rest(session, user.name)


def room_left(session: Session, user: User) -> int | None:
    limit = user.limits.get("stored_bytes")
    return None if limit is None else int(limit) - stored_bytes(session, user.name)


def out_of_room(session: Session, user: User) -> str | None:
    """Why the user's jobs may store no more, if that is so."""
    room = room_left(session, user)
    return None if room is None or room > 0 else f"{_limit(user, 'stored_bytes')} is reached"


def _queued_jobs(session: Session, owner: str) -> int:
    return session.scalar(select(func.count()).where(Job.owner == owner, Job.state == State.QUEUED)) or 0


def _limit(user: User, name: str) -> str:
    value = user.limits[name]
    return f"{user.name}'s {name} limit of {_bytes(value) if name == 'stored_bytes' else value}"


def _bytes(count: int) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ")
