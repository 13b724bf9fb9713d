"""The key for secrets is in neither the database nor the object store, and a service has only one."""

import io
import os
import shutil

import pytest
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from paceline.errors import ConflictError, NotFoundError, PacelineError
from paceline.settings import Settings
from paceline.spec import parse_job
from paceline_control.notifier import deliver
from paceline_control.services import Services
from paceline_control.store.models import Channel, Event, Secret
from paceline_control.store.pages import Window
from paceline_migrations import upgrade
from tests.api.acting import WINE

HOOK = "json://127.0.0.1:9/hook"
"""Nothing is ever sent to it."""


def embedded(home, **settings):
    service = Services(Settings(home=home, **settings), timers=False)
    upgrade(service.database)
    service.take_over(embedded=True)
    return service


@pytest.fixture
def process(database_url, tmp_path):
    """Makes one of a cluster's processes, each with a home of its own."""
    made = []

    def make(key):
        shared = {"database_url": database_url, "storage_url": (tmp_path / "store").as_uri(), "broker_url": "redis://"}
        made.append(Services(Settings(home=tmp_path / str(len(made)), secret_key=key, **shared), timers=False))
        upgrade(made[-1].database)
        return made[-1]

    yield make
    for each in made:
        each.database.engine.dispose()


def store_as_released(service):
    """A secret and a channel, under a key in the object store. Returns that key."""
    key = AESGCM.generate_key(256)

    def sealed(text, binding):
        return ((nonce := os.urandom(12)) + AESGCM(key).encrypt(nonce, text.encode(), binding.encode())).hex()

    service.storage.put("keys/secrets.key", io.BytesIO(key))
    with service.database.write() as session:
        session.add(Secret(owner="admin", name="OLD", ciphertext=sealed("old", "admin\0OLD"), updated_at=0))
        session.add(Channel(name="chat", ciphertext=sealed(HOOK, "\0channel\0chat"), updated_at=0))
    return key


def test_an_embedded_service_moves_a_stored_key_to_its_home_and_the_old_key_opens_nothing(tmp_path):
    upgrade((before := Services(Settings(home=tmp_path), timers=False)).database)
    old_key = store_as_released(before)
    service = embedded(tmp_path)
    assert (service.secrets.values("admin", ["OLD"]), service.channels.url("chat")) == ({"OLD": "old"}, HOOK)
    assert list(service.storage.files()) == []
    sealed = bytes.fromhex(service.secrets.all("admin")[0].ciphertext)
    with pytest.raises(InvalidTag):
        AESGCM(old_key).decrypt(sealed[:12], sealed[12:], b"admin\0OLD")


def test_a_cluster_keeps_its_stored_key_until_it_is_given_one_and_then_every_process_has_the_secrets(process):
    store_as_released(keyless := process(None))
    with pytest.raises(PacelineError, match="set PACELINE_SECRET_KEY"):
        keyless.take_over()
    with pytest.raises(PacelineError, match="run `paceline migrate`"):
        keyless.check_taken_over()
    assert [file.name for file in keyless.storage.files()] == ["keys/secrets.key"]

    process("ours").take_over()
    api, worker = process("ours"), process("ours")
    api.check_taken_over()
    api.secrets.put("admin", "NEW", "new")
    assert worker.secrets.values("admin", ["OLD", "NEW"]) == {"OLD": "old", "NEW": "new"}
    assert (list(api.storage.files()), api.cipher.fault()) == ([], None)


def test_a_stored_key_outlasts_a_migration_that_fails_before_the_new_key_is_kept(tmp_path):
    upgrade((service := Services(Settings(home=tmp_path), timers=False)).database)
    store_as_released(service)
    (tmp_path / "secret.draft").mkdir()  # where the new key would be written
    with pytest.raises(IsADirectoryError):
        service.take_over(embedded=True)
    (tmp_path / "secret.draft").rmdir()
    assert embedded(tmp_path).secrets.values("admin", ["OLD"]) == {"OLD": "old"}


@pytest.mark.parametrize("key", [None, "mistyped"])
def test_a_process_with_no_key_or_a_wrong_one_says_so_and_makes_no_second_one(process, tmp_path, key):
    (api := process("ours")).take_over()
    api.secrets.put("admin", "A", "a")
    other = process(key)
    assert "PACELINE_SECRET_KEY" in other.cipher.fault()
    for put in (lambda: other.secrets.put("admin", "A", "b"), lambda: other.channels.put("chat", HOOK)):
        with pytest.raises(ConflictError, match="PACELINE_SECRET_KEY"):
            put()
    assert (api.secrets.values("admin", ["A"]), list(tmp_path.rglob("*.key"))) == ({"A": "a"}, [])


def test_without_its_key_a_secret_is_mended_by_setting_it_and_the_rest_return_with_the_key(tmp_path, caplog):
    service = embedded(tmp_path / "home")
    for name in "AB":
        service.secrets.put("admin", name, name.lower())
    shutil.move(tmp_path / "home/secret.key", tmp_path / "kept")

    service = embedded(tmp_path / "home")
    assert "no key for 2 of the 2" in service.cipher.fault()
    assert not (tmp_path / "home/secret.key").exists()
    with pytest.raises(NotFoundError, match="set it again with `paceline secrets set A`"):
        service.secrets.values("admin", ["A"])
    service.secrets.put("admin", "A", "again")
    assert service.secrets.values("admin", ["A"]) == {"A": "again"}
    assert "Making a new key" in caplog.text

    service = embedded(tmp_path / "home", secret_key=(tmp_path / "kept").read_text().strip())
    assert service.secrets.values("admin", ["A", "B"]) == {"A": "again", "B": "b"}


def test_a_job_whose_channel_cannot_be_decrypted_is_told_once_and_its_notification_waits(tmp_path):
    embedded(tmp_path, secret_key="lost").channels.put("chat", HOOK)
    service = embedded(tmp_path, secret_key="another")
    job = service.jobs.submit("admin", parse_job(WINE | {"notify": {"channel": "chat", "when": "cancelled"}}))
    service.jobs.cancel(job.id)
    deliver(service.channels, "http://127.0.0.1")
    with pytest.raises(NotFoundError):
        service.channels.url("chat")
    (told,) = [each for each in service.jobs.history(job.id, Event.number, Window()).items if each.kind == "warning"]
    assert "paceline channels set chat" in told.message
    assert service.channels.waiting() == {"chat": 1}
    service.channels.put("chat", HOOK)
    assert service.channels.url("chat") == HOOK
