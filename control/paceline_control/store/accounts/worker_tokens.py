"""The tokens with which workers and pools join."""

import secrets
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import delete, func, insert, select, update
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, NotFoundError, unknown
from paceline.spec import SpecError
from paceline_control.store.accounts.projects import find_project
from paceline_control.store.accounts.users import ADMIN, token_sha256
from paceline_control.store.database import Database, now, one_at_a_time
from paceline_control.store.models import Handout, Worker, WorkerToken

PREFIX = "plw_"


class TokenStatus(NamedTuple):
    name: str
    projects: list[str] | None
    created_at: float
    workers: int


class WorkerTokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, name: str, projects: Sequence[str]) -> tuple[TokenStatus, str]:
        """With no `projects`, it is for every job. The token is never shown again."""
        token = f"{PREFIX}{secrets.token_urlsafe(32)}"
        with self._database.write() as session:
            one_at_a_time(session, "worker tokens")
            if taken := session.scalar(
                select(WorkerToken.name).where(func.lower(WorkerToken.name) == func.lower(name))
            ):
                raise ConflictError(f'there is already a worker token "{taken}"')
            try:
                names = [find_project(session, each, ADMIN).name for each in sorted(set(projects))] or None
            except NotFoundError as error:
                raise SpecError({"projects": str(error)}) from None
            session.add(WorkerToken(name=name, sha256=token_sha256(token), projects=names, created_at=now(session)))
            return TokenStatus(name, names, now(session), 0), token

    def all(self) -> list[TokenStatus]:
        with self._database.read() as session:
            alive = (Worker.token == WorkerToken.name, ~Worker.retired, Worker.lease_until > now(session))
            columns = WorkerToken.name, WorkerToken.projects, WorkerToken.created_at
            query = select(*columns, select(func.count()).where(*alive).scalar_subquery()).order_by(WorkerToken.name)
            return [TokenStatus(*row) for row in session.execute(query)]

    def revoke(self, name: str) -> None:
        """Its workers are retired, so their jobs move in the next round."""
        with self._database.write() as session:
            if not (token := session.get(WorkerToken, name, with_for_update=True)):
                raise NotFoundError(unknown("worker token", name, session.scalars(select(WorkerToken.name)).all()))
            session.delete(token)
            theirs = select(Worker.id).where(Worker.token == name).order_by(Worker.id).with_for_update(key_share=True)
            session.execute(update(Worker).where(Worker.id.in_(theirs)).values(retired=True))

    def in_force(self, hashes: Collection[str]) -> dict[str, WorkerToken]:
        """Those that have these hashes, by their hashes."""
        with self._database.read() as session:
            found = session.scalars(select(WorkerToken).where(WorkerToken.sha256.in_(hashes)))
            return {each.sha256: each for each in found}

    def hand_out(self, name: str, hashes: set[str]) -> None:
        if new := hashes - self.handed_out(name, hashes):
            with self._database.write() as session:
                # Its lock keeps two workers from adding the same row.
                exists = session.get(WorkerToken, name, with_for_update={"key_share": True})
                if exists and (new := new - _handed_out(session, name, new)):
                    session.execute(insert(Handout), [{"token": name, "sha256": each} for each in new])

    def handed_out(self, name: str, hashes: set[str]) -> set[str]:
        """Those of these hashes whose data the token's workers have been given."""
        with self._database.read() as session:
            return _handed_out(session, name, hashes)

    def forget(self, hashes: set[str]) -> None:
        """Their data has been deleted."""
        for some in _in_thousands(hashes):
            with self._database.write() as session:
                session.execute(delete(Handout).where(Handout.sha256.in_(some)))


def _handed_out(session: Session, name: str, hashes: set[str]) -> set[str]:
    its = select(Handout.sha256).where(Handout.token == name)
    return {each for some in _in_thousands(hashes) for each in session.scalars(its.where(Handout.sha256.in_(some)))}


def _in_thousands(hashes: set[str]) -> list[list[str]]:
    listed = list(hashes)
    return [listed[start : start + 1000] for start in range(0, len(listed), 1000)]
