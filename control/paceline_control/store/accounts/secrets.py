"""Users' secrets. The database has only their ciphertext, and no route returns a value."""

from collections.abc import Collection, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.errors import LimitError, NotFoundError, unknown
from paceline_control.store.accounts.cipher import Cipher
from paceline_control.store.database import Database, now, one_at_a_time
from paceline_control.store.models import Secret

MAX_SECRETS = 500


def missing(session: Session, owner: str, wanted: Collection[str]) -> str | None:
    """What to say if the user lacks one of these secrets."""
    names = session.scalars(select(Secret.name).where(Secret.owner == owner)).all() if wanted else []
    for name in wanted:
        if name not in names:
            return f"set it with `paceline secrets set {name}`, as you have {unknown('secret', name, names)}"
    return None


class Secrets:
    def __init__(self, database: Database, cipher: Cipher) -> None:
        self._database = database
        self._cipher = cipher

    def put(self, owner: str, name: str, value: str) -> Secret:
        secret = Secret(owner=owner, name=name)
        secret.ciphertext = self._cipher.encrypt(value, secret)
        with self._database.write() as session:
            one_at_a_time(session, f"user {owner}")
            if len({name, *session.scalars(select(Secret.name).where(Secret.owner == owner))}) > MAX_SECRETS:
                raise LimitError(f"a user may have {MAX_SECRETS} secrets; delete one")
            secret.updated_at = now(session)
            return session.merge(secret)

    def all(self, owner: str) -> Sequence[Secret]:
        with self._database.read() as session:
            return session.scalars(select(Secret).where(Secret.owner == owner).order_by(Secret.name)).all()

    def delete(self, owner: str, name: str) -> None:
        with self._database.write() as session:
            if not (secret := session.get(Secret, (owner, name))):
                raise NotFoundError(f'no secret "{name}"')
            session.delete(secret)

    def values(self, owner: str, names: Collection[str]) -> dict[str, str]:
        """For the worker that runs one of this user's jobs. Raises NotFoundError for one that cannot be had."""
        if not names:
            return {}
        with self._database.read() as session:
            if fault := missing(session, owner, names):
                raise NotFoundError(fault)
        return {each.name: self._cipher.decrypt(each) for each in self.all(owner) if each.name in names}
