"""Projects, their members, and which rows each user may see."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, delete, func, select, true, update
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, ForbiddenError, LimitError, NotFoundError, unknown
from paceline.spec import SpecError
from paceline_control.store.accounts.users import ADMIN, find_user
from paceline_control.store.database import Database, now, one_at_a_time
from paceline_control.store.models import Dataset, Job, Member, NamedModel, Project, Sweep, WorkerToken

MAX_PROJECTS = 200
"""That one user owns."""

Shared = Job | Sweep | Dataset


def projects_of(session: Session, user: str) -> Sequence[str]:
    return session.scalars(select(Member.project).where(Member.user == user).order_by(Member.project)).all()


def seen_by(session: Session, caller: str, table: type[Shared | NamedModel]) -> ColumnElement[bool]:
    """The rows that are the caller's own, or in one of the caller's projects."""
    if caller == ADMIN:
        return true()
    # Without a project, a list is read straight from its owner's index.
    projects = projects_of(session, caller)
    return (table.owner == caller) | table.project.in_(projects) if projects else table.owner == caller


def sees(session: Session, user: str, row: Shared) -> bool:
    return user in (ADMIN, row.owner) or row.project in projects_of(session, user)


def readers_of(session: Session, row: Shared) -> list[str]:
    return [ADMIN, row.owner, *session.scalars(select(Member.user).where(Member.project == row.project))]


def check_owner(caller: str, row: Shared) -> None:
    if caller not in (ADMIN, row.owner):
        raise ForbiddenError(f"{row.id} belongs to {row.owner}; only its owner or the administrator may change it")


def find_project(session: Session, name: str, caller: str) -> Project:
    """To one who is no member, it does not exist. Until the transaction ends, it is not deleted and loses no member."""
    found = session.scalar(select(Project).where(Project.name == name).with_for_update(read=True))
    known = session.scalars(select(Project.name)).all() if caller == ADMIN else projects_of(session, caller)
    if not found or name not in known:
        advice = "" if known else " Make it with `paceline projects create`, or ask its owner to add you."
        raise NotFoundError(f"you have {unknown('project', name, known)}{advice}")
    return found


def check_member(session: Session, caller: str, project: str | None) -> None:
    """Before something is put into a project."""
    try:
        if project is not None:
            find_project(session, project, caller)
    except NotFoundError as error:
        raise SpecError({"project": str(error)}) from None


class Team(NamedTuple):
    name: str
    owner: str
    created_at: float
    members: list[str]


class Projects:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, owner: str, name: str) -> Team:
        with self._database.write() as session:
            one_at_a_time(session, "projects")
            if session.scalar(select(Project.name).where(func.lower(Project.name) == func.lower(name))):
                raise ConflictError(f'there is already a project "{name}"; ask its owner to add you')
            if session.scalars(select(func.count()).where(Project.owner == owner)).one() >= MAX_PROJECTS:
                raise LimitError(f"a user may own {MAX_PROJECTS} projects; delete one")
            session.add(project := Project(name=name, owner=owner, created_at=now(session)))
            session.flush()
            session.add(Member(user=owner, project=name))
            return _teams(session, [project])[0]

    def all(self, caller: str) -> list[Team]:
        with self._database.read() as session:
            theirs = true() if caller == ADMIN else Project.name.in_(projects_of(session, caller))
            return _teams(session, session.scalars(select(Project).where(theirs).order_by(Project.name)).all())

    def get(self, caller: str, name: str) -> Team:
        with self._database.read() as session:
            return _teams(session, [find_project(session, name, caller)])[0]

    def add_member(self, caller: str, name: str, user: str) -> Team:
        with self._database.write() as session:
            project = _lock(session, name, caller)
            session.merge(Member(user=find_user(session, user).name, project=name))
            return _teams(session, [project])[0]

    def remove_member(self, caller: str, name: str, user: str) -> None:
        """Any member may leave."""
        with self._database.write() as session:
            if user == _lock(session, name, caller, as_owner=user != caller).owner:
                raise ConflictError(f"{user} owns the project, and so stays in it; delete the project instead")
            if not (member := session.get(Member, (user, name))):
                raise NotFoundError(f'the project has no member "{user}"')
            session.delete(member)

    def delete(self, caller: str, name: str) -> None:
        """What was in it stays, and is private to its owner."""
        with self._database.write() as session:
            project = _lock(session, name, caller)
            for table in (NamedModel, Sweep, Job, Dataset):
                session.execute(update(table).where(table.project == name).values(project=None))
            session.execute(delete(Member).where(Member.project == name))
            # Or whoever next made a project of this name would get those workers.
            for token in session.scalars(select(WorkerToken).with_for_update()):
                token.projects = token.projects and [each for each in token.projects if each != name]
            session.delete(project)

    def memberships(self, users: Collection[str]) -> set[tuple[str, str | None]]:
        """Pairs of one of these users and a project."""
        with self._database.read() as session:
            return set(session.execute(select(Member.user, Member.project).where(Member.user.in_(users))).all())


def _lock(session: Session, name: str, caller: str, as_owner: bool = True) -> Project:
    session.execute(select(Project.name).where(Project.name == name).with_for_update())
    project = find_project(session, name, caller)
    if as_owner and caller not in (ADMIN, project.owner):
        raise ForbiddenError(f"only {project.owner}, who owns the project, or the administrator may change it")
    return project


def _teams(session: Session, projects: Sequence[Project]) -> list[Team]:
    members = defaultdict(list)
    theirs = select(Member).where(Member.project.in_([each.name for each in projects]))
    for member in session.scalars(theirs.order_by(Member.user)):
        members[member.project].append(member.user)
    return [Team(each.name, each.owner, each.created_at, members[each.name]) for each in projects]
