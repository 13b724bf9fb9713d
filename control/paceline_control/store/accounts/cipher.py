"""Encrypts what a backup must not give away, with a key that is in neither the database nor the object store."""

import hashlib
import hmac
import logging
import os
from collections.abc import Iterable
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from sqlalchemy import select
from sqlalchemy.orm import Session

from paceline.errors import ConflictError, MissingObjectError, NotFoundError, PacelineError
from paceline.home import Home
from paceline.settings import MEMORY_BROKER, Settings
from paceline_control.storage import Storage
from paceline_control.store import fingerprints
from paceline_control.store.database import Database, one_at_a_time
from paceline_control.store.models import Channel, Secret

log = logging.getLogger(__name__)

STORED_KEYS = "keys"
"""The prefix in the object store under which earlier releases kept their key."""
NONCE_BYTES = 12
_KEY = "key for secrets"
_SET_IT = "set PACELINE_SECRET_KEY to one long random value for every process, and run `paceline migrate`"

_NO_KEY = f"this process has no key for secrets; the administrator must {_SET_IT}"


class Cipher:
    def __init__(self, database: Database, storage: Storage, settings: Settings) -> None:
        self._database, self._storage, self._home = database, storage, Home(settings.home)
        self._configured = _sha256(settings.secret_key.get_secret_value()) if settings.secret_key else None
        is_alone = settings.broker_url.get_secret_value().startswith(MEMORY_BROKER)
        self._home_may_keep = is_alone and not (settings.database_url and settings.storage_url)
        """Whether a key in the home folder would reach every process, and last as long as the service's data."""

    def encrypt(self, text: str, row: Secret | Channel) -> str:
        with self._database.write() as session:
            one_at_a_time(session, _KEY)
            if self._home_may_keep and not self._key():
                self._make_key(session, replacing=bool(_encrypted(session)))
            if not (key := self._key()):
                raise ConflictError(_NO_KEY)
            if fault := self._mismatch(session):
                raise ConflictError(fault)
            fingerprints.record(session, _KEY, _fingerprint(key))
        return _sealed(text, row, key)

    def decrypt(self, row: Secret | Channel) -> str:
        if (text := _opened(row, [self._key()])) is not None:
            return text
        what = row.name if isinstance(row, Secret) else f"the URL of the channel {row.name}"
        command = f"paceline {'secrets' if isinstance(row, Secret) else 'channels'} set {row.name}"
        advice = "the administrator can give every process the key that it was set with (PACELINE_SECRET_KEY)"
        raise NotFoundError(f"there is no key that decrypts {what}; set it again with `{command}`, or {advice}")

    def adopt(self, embedded: bool, is_new: bool) -> None:
        """Make this process's key the service's, and encrypt with it all that an earlier key decrypts.

        `is_new` says that the database has just been upgraded or restored.
        """
        stored = self._stored_key() if is_new or self.fault() else None
        with self._database.write() as session:
            one_at_a_time(session, _KEY)
            rows = _encrypted(session)
            uses_home = self._home_may_keep and bool(embedded or stored)
            # Secrets whose key is missing wait for it, until somebody sets one again.
            if uses_home and not self._key() and (stored or not rows):
                self._make_key(session, replacing=False)
            if key := self._key() if uses_home else self._configured:
                earlier = [stored, _derived(self._home.key())]
                for row in (each for each in rows if _opened(each, [key]) is None):
                    if (text := _opened(row, earlier)) is not None:
                        row.ciphertext = _sealed(text, row, key)
                fingerprints.record(session, _KEY, _fingerprint(key))
            elif any(_opened(row, [stored]) is not None for row in rows):
                raise PacelineError(f"the key for secrets is in the object store, and so in every backup; {_SET_IT}")
        if stored:
            self._storage.delete(STORED_KEYS)

    def fault(self) -> str | None:
        """What the operator should know, if this process cannot read or write all secrets."""
        with self._database.read() as session:
            rows, mismatch = _encrypted(session), self._mismatch(session)
        key = self._key()
        if mismatch or not (unreadable := sum(_opened(row, [key]) is None for row in rows)):
            return mismatch
        where = "as PACELINE_SECRET_KEY" + f", or in {self._home.key_file}" * self._home_may_keep
        return (
            f"there is no key for {unreadable} of the {len(rows)} secrets and channels; "
            f"give the key that they were set with {where}, or have them set again"
        )

    def _key(self) -> bytes | None:
        return self._configured or (_derived(self._home.key()) if self._home_may_keep else None)

    def _mismatch(self, session: Session) -> str | None:
        key, recorded = self._key(), fingerprints.recorded(session, _KEY)
        if recorded and not key and not self._home_may_keep:
            return _NO_KEY
        if key and recorded and recorded != _fingerprint(key):
            return (
                "this process's key for secrets is not the service's; "
                "give it the PACELINE_SECRET_KEY that `paceline migrate` was run with"
            )
        return None

    def _make_key(self, session: Session, replacing: bool) -> None:
        if replacing:
            log.warning("Making a new key for secrets in %s, as the earlier one is not there.", self._home.key_file)
        fingerprints.record(session, _KEY, _fingerprint(_sha256(self._home.make_key())))

    def _stored_key(self) -> bytes | None:
        try:
            return self._storage.open(f"{STORED_KEYS}/secrets.key").read()
        except MissingObjectError:
            return None


def _encrypted(session: Session) -> list[Secret | Channel]:
    return [*session.scalars(select(Secret)), *session.scalars(select(Channel))]


def _sha256(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()


def _derived(text: str | None) -> bytes | None:
    return _sha256(text) if text else None


def _fingerprint(key: bytes) -> str:
    return hmac.new(key, b"fingerprint", "sha256").hexdigest()


def _binding(row: Secret | Channel) -> bytes:
    """Copied to another row, a ciphertext does not decrypt."""
    return (f"{row.owner}\0{row.name}" if isinstance(row, Secret) else f"\0channel\0{row.name}").encode()


def _sealed(text: str, row: Secret | Channel, key: bytes) -> str:
    nonce = os.urandom(NONCE_BYTES)
    return (nonce + AESGCM(key).encrypt(nonce, text.encode(), _binding(row))).hex()


def _opened(row: Secret | Channel, keys: Iterable[bytes | None]) -> str | None:
    sealed = bytes.fromhex(row.ciphertext)
    for key in filter(None, keys):
        with suppress(InvalidTag):
            return AESGCM(key).decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], _binding(row)).decode()
    return None
