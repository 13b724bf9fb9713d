"""Users' secrets. The database has only their ciphertext, and no route returns a value."""

import hashlib
import io
import os
from collections.abc import Collection, Sequence
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import SecretStr
from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.errors import LimitError, NotFoundError
from paceline.spec.fields import unknown
from paceline.storage import MissingObjectError, Storage
from paceline.store.database import Database, now, one_at_a_time
from paceline.store.models import Secret

MAX_SECRETS = 500
KEY_OBJECT = "keys/secrets.key"
"""Without PACELINE_SECRET_KEY, the key is kept here, so that a copy of the database alone gives nothing away."""
NONCE_BYTES = 12


def missing(session: Session, owner: str, wanted: Collection[str]) -> str | None:
    """What to say if the user lacks one of these secrets."""
    names = session.scalars(select(Secret.name).where(Secret.owner == owner)).all() if wanted else []
    for name in wanted:
        if name not in names:
            return f"set it with `paceline secrets set {name}`, as you have {unknown('secret', name, names)}"
    return None


class Secrets:
    def __init__(self, database: Database, storage: Storage, key: SecretStr | None) -> None:
        self._database = database
        self._storage = storage
        self._configured = key and hashlib.sha256(key.get_secret_value().encode()).digest()

    def put(self, owner: str, name: str, value: str) -> Secret:
        nonce = os.urandom(NONCE_BYTES)
        key = self._configured or self._stored_key() or self._new_key()
        sealed = nonce + AESGCM(key).encrypt(nonce, value.encode(), _binding(owner, name))
        with self._database.write() as session:
            one_at_a_time(session, f"user {owner}")
            if len({name, *session.scalars(select(Secret.name).where(Secret.owner == owner))}) > MAX_SECRETS:
                raise LimitError(f"a user may have {MAX_SECRETS} secrets; delete one")
            return session.merge(Secret(owner=owner, name=name, ciphertext=sealed.hex(), updated_at=now(session)))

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
        keys = [key for key in (self._configured, self._stored_key()) if key]
        return {each.name: _decrypt(each, keys) for each in self.all(owner) if each.name in names}

    def _stored_key(self) -> bytes | None:
        try:
            return self._storage.open(KEY_OBJECT).read()
        except MissingObjectError:
            return None

    def _new_key(self) -> bytes:
        with self._database.write() as session:
            one_at_a_time(session, KEY_OBJECT)  # another replica may be making one too
            if not (key := self._stored_key()):
                self._storage.put(KEY_OBJECT, io.BytesIO(key := AESGCM.generate_key(256)))
            return key


def _binding(owner: str, name: str) -> bytes:
    """A ciphertext that is copied to another row does not decrypt there."""
    return f"{owner}\0{name}".encode()


def _decrypt(secret: Secret, keys: list[bytes]) -> str:
    sealed, binding = bytes.fromhex(secret.ciphertext), _binding(secret.owner, secret.name)
    for key in keys:
        with suppress(InvalidTag):
            return AESGCM(key).decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], binding).decode()
    advice = "give the API and the workers the same PACELINE_SECRET_KEY, or set the secret again"
    raise NotFoundError(f"the worker has no key that decrypts {secret.name}; {advice}")
