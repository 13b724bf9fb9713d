"""The checks of the services that the settings name. No message shows a password, a key or a token."""

import io
import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from urllib.parse import unquote

from paceline.client import Client
from paceline.errors import MissingObjectError, PacelineError
from paceline.plane.remote import greet
from paceline.settings import MEMORY_BROKER, Settings
from paceline_control.broker import Broker
from paceline_control.storage import Storage
from paceline_control.store.database import SCHEMA_REVISION, Database, DatabaseDownError
from paceline_worker.doctor.checks import Check, CheckError

REACHABLE = "and that the server is up and this machine can reach it"


def checks(settings: Settings) -> list[Check]:
    """With nothing set there are none, as `paceline up` makes its own database and object store."""
    clustered = not settings.broker_url.get_secret_value().startswith(MEMORY_BROKER)
    keys = "AWS_ENDPOINT_URL, AWS_REGION and the keys, which must allow writing, reading, listing and deleting"
    is_client = settings.url and (settings.token or not settings.worker_token)
    candidates = [
        (clustered or settings.database_url, "database", _database, f"Check PACELINE_DATABASE_URL, {REACHABLE}."),
        (clustered, "broker", _broker, f"Check PACELINE_BROKER_URL, {REACHABLE}."),
        (clustered or settings.storage_url, "object store", _storage, f"Check PACELINE_STORAGE_URL; for S3, {keys}."),
        (is_client, "API", _api, f"Check PACELINE_URL and PACELINE_TOKEN, {REACHABLE}."),
        (settings.worker_token, "worker token", _worker_token, "`paceline worker` would stop with the same message."),
    ]
    return [Check(name, partial(_redacted, run, settings), remedy) for used, name, run, remedy in candidates if used]


def _database(settings: Settings) -> str:
    database = Database(settings.database)
    try:
        database.check_schema()
    except DatabaseDownError:
        raise
    except PacelineError as error:
        raise CheckError(f"{database.engine.dialect.name} answers, but {error}.") from None
    return f"{database.engine.dialect.name} answers, and its schema is at {SCHEMA_REVISION}."


def _broker(settings: Settings) -> str:
    Broker(settings.broker_url.get_secret_value()).check()
    return "It answers."


def _storage(settings: Settings) -> str:
    storage, prefix, content = Storage(settings.storage), f"doctor-{uuid.uuid4().hex}", os.urandom(1024)
    key = f"{prefix}/test"
    storage.put(key, io.BytesIO(content))
    try:
        if b"".join(storage.read(key, 0, len(content))) != content:
            raise PacelineError("An object came back with other bytes than were written")
    finally:
        storage.delete(prefix)
    with suppress(MissingObjectError):
        storage.size(key)
        raise PacelineError(f"The object {key} is still there after it was deleted")
    return "An object was written, read back and deleted."


def _api(settings: Settings) -> str:
    with Client(settings.url, patience=0) as client:
        return f"It answers, and the token is {client.me()['name']}'s."


def _worker_token(settings: Settings) -> str:
    api, welcome = greet(settings)
    api.close()
    return f'The API answers, and knows it as "{welcome.token}".'


def _redacted(check: Callable[[Settings], str], settings: Settings) -> str:
    try:
        return check(settings)
    except CheckError:  # in our own words
        raise
    except Exception as error:
        message = str(error)
        for secret in sorted(filter(None, _secrets(settings)), key=len, reverse=True):
            message = re.sub(rf"(?i)(?<![a-z0-9]){re.escape(secret)}(?![a-z0-9])", "***", message)
        raise PacelineError(message) from None


def _secrets(settings: Settings) -> list[str]:
    secrets = [os.environ.get(name, "") for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "PGPASSWORD")]
    secrets += [each.get_secret_value() for each in (settings.token, settings.worker_token) if each]
    urls = [settings.database, settings.broker_url.get_secret_value(), settings.storage, settings.url or ""]
    for url in [*urls, os.environ.get("AWS_ENDPOINT_URL", "")]:
        for password in re.findall(r"^(?:\w[\w+]*://)?[^:]*:(?!//)(.*)@", url) + re.findall(r"password=([^&]*)", url):
            # A parser cuts a password at a character that was not escaped, and quotes a piece as the host or the port.
            secrets += [password, unquote(password), *re.split(r"[@/:?#\[\]]", password)]
    return secrets
