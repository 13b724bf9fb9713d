"""Encrypts what a copy of the database must not give away."""

import hashlib
import io
import os
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import SecretStr

from paceline.errors import NotFoundError
from paceline.storage import MissingObjectError, Storage
from paceline.store.database import Database, one_at_a_time

KEY_OBJECT = "keys/secrets.key"
"""Without PACELINE_SECRET_KEY, the key is kept here."""
NONCE_BYTES = 12


class Cipher:
    """A `binding` names a ciphertext's row. Copied to another row, it does not decrypt."""

    def __init__(self, database: Database, storage: Storage, key: SecretStr | None) -> None:
        self._database = database
        self._storage = storage
        self._configured = hashlib.sha256(key.get_secret_value().encode()).digest() if key else None

    def encrypt(self, text: str, binding: str) -> str:
        nonce = os.urandom(NONCE_BYTES)
        key = self._configured or self._stored_key() or self._new_key()
        return (nonce + AESGCM(key).encrypt(nonce, text.encode(), binding.encode())).hex()

    def decrypt(self, ciphertext: str, binding: str, what: str) -> str:
        sealed = bytes.fromhex(ciphertext)
        for key in filter(None, (self._configured, self._stored_key())):
            with suppress(InvalidTag):
                return AESGCM(key).decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], binding.encode()).decode()
        advice = "give the API and the workers the same PACELINE_SECRET_KEY, or set it again"
        raise NotFoundError(f"there is no key that decrypts {what}; {advice}")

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
