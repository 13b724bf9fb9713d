"""Users and their tokens."""

import hashlib
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, NotFoundError
from paceline_control.store.accounts import quotas
from paceline_control.store.accounts.quotas import ADMIN as ADMIN
from paceline_control.store.database import Database, now, one_at_a_time
from paceline_control.store.models import User
from paceline_control.store.pages import Page, Window, read_page


def token_sha256(token: str) -> str:
    """A token is 256 random bits, so it needs neither salt nor a slow hash."""
    return hashlib.sha256(token.encode()).hexdigest()


class Users:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, name: str, limits: Mapping[str, int | None]) -> tuple[User, str]:
        """The user and the token, which is never shown again."""
        with self._database.write() as session:
            one_at_a_time(session, "users")
            if taken := session.scalar(select(User.name).where(func.lower(User.name) == func.lower(name))):
                raise ConflictError(f'there is already a user "{taken}"')
            user = User(name=name, limits=_set_only(limits), created_at=now(session))
            session.add(user)
            return user, _issue_token(user)

    def change(self, name: str, disabled: bool | None, limits: Mapping[str, int | None]) -> User:
        """Limits that are not named stay as they are, and None removes one."""
        with self._database.write() as session:
            user = _lock(session, name, "the administrator cannot be disabled or limited")
            user.disabled = user.disabled if disabled is None else disabled
            user.limits = _set_only({**user.limits, **limits})
            return user

    def replace_token(self, name: str) -> tuple[User, str]:
        with self._database.write() as session:
            user = _lock(session, name, "to replace the administrator's token, restart with another PACELINE_TOKEN")
            return user, _issue_token(user)

    def get(self, name: str) -> User:
        with self._database.read() as session:
            return find_user(session, name)

    def page(self, window: Window) -> Page[User]:
        with self._database.read() as session:
            return read_page(session, User.number, [], window)

    def usage(self, user: User) -> quotas.Usage:
        with self._database.read() as session:
            return quotas.usage(session, user.name)

    def holders(self, hashes: Collection[str]) -> dict[str | None, str]:
        """By each of these tokens' hashes that is in force, its user's name."""
        with self._database.read() as session:
            query = select(User.token_sha256, User.name).where(User.token_sha256.in_(hashes), ~User.disabled)
            return dict(session.execute(query).all())


def find_user(session: Session, name: str) -> User:
    if not (user := session.scalar(select(User).where(User.name == name))):
        raise NotFoundError(f'no user "{name}"')
    return user


def _lock(session: Session, name: str, why_not_the_administrator: str) -> User:
    if name == ADMIN:
        raise ConflictError(why_not_the_administrator)
    one_at_a_time(session, "users")
    return find_user(session, name)


def _issue_token(user: User) -> str:
    token = f"pl_{secrets.token_urlsafe(32)}"
    user.token_sha256 = token_sha256(token)
    return token


def _set_only(limits: Mapping[str, int | None]) -> dict[str, Any]:
    return {name: value for name, value in limits.items() if value is not None}
