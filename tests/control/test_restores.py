"""Backups that were taken, or stopped half way, in the ways that the manual describes."""

import hashlib
import io
import json
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing

import pytest
from sqlalchemy import delete, func, select

from paceline.errors import PacelineError
from paceline.settings import Settings
from paceline_cli.commands.backup import backup
from paceline_control.services import Services
from paceline_control.store import restores
from paceline_control.store.contents import garbage
from paceline_control.store.models import Backup, Fingerprint
from paceline_migrations import upgrade
from tests.api.acting import TABLE, Running
from tests.control.scheduler.test_fairness import submit
from tests.control.test_secret_key import embedded
from tests.harness.compose import program


def add_dataset(service, owner="admin", files=None, project=None):
    with tempfile.TemporaryDirectory() as folder:
        streams = {}
        for name, content in (files or {"table.npz": TABLE}).items():
            streams[name] = open(f"{folder}/{name}", "w+b")  # noqa: PTH123, SIM115
            streams[name].write(content)
        try:
            return service.datasets.add(owner, "data", streams, project=project)
        finally:
            for stream in streams.values():
                stream.close()


def add_code(service, upload_id, **files):
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    entries = [{"name": name, "size": len(files[name]), "sha256": hashes[name]} for name in files]
    listing = io.BytesIO(json.dumps({"files": entries, "sent": list(hashes.values())}).encode())
    with tempfile.TemporaryFile() as contents:
        contents.write(b"".join(files.values()))
        return service.datasets.add_code("admin", "code", {"listing.json": listing, "contents": contents}, upload_id)


def fill(service):
    """A dataset, a code folder, a secret, and a running job with a checkpoint."""
    add_dataset(service)
    add_code(service, "ds-c0de", train=b"print(1)")
    service.secrets.put("admin", "A", "a")
    submit(service, "admin")
    Running(service).checkpoint()
    return service


def holds(service):
    with service.database.read() as session:
        return session.scalar(select(func.count()).select_from(Backup))


@pytest.fixture
def live(tmp_path, monkeypatch):
    service = fill(embedded(home := tmp_path / "home"))
    (home / "token").write_text("the-live-token\n")
    garbage.hold(service.database, "nightly", 900)
    monkeypatch.setenv("PACELINE_HOME", str(home))
    return service


def test_a_backup_has_no_key_token_or_hold_and_with_the_key_it_has_the_secrets(live, tmp_path):
    backup(out=(out := tmp_path / "backup"))
    held = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    key = (tmp_path / "home/secret.key").read_text().strip()
    assert [each for each in (key.encode(), hashlib.sha256(key.encode()).digest(), b"live-token") if each in held] == []

    without = embedded(shutil.copytree(out, tmp_path / "without"))
    assert (holds(without), "no key for 1 of the 1" in without.cipher.fault()) == (0, True)
    shutil.copy(tmp_path / "home/secret.key", out)
    assert embedded(out).secrets.values("admin", ["A"]) == {"A": "a"}


def test_a_backup_of_a_home_that_is_not_upgraded_yet_leaves_its_stored_key_out(live, tmp_path, capsys):
    live.storage.put("keys/secrets.key", io.BytesIO(bytes(32)))
    backup(out=tmp_path / "backup")
    assert list((tmp_path / "backup").rglob("*.key")) == []
    assert "keys/secrets.key" in capsys.readouterr().err.replace("\n", "")


def test_a_backup_that_is_stopped_at_any_file_is_refused_at_every_start(live, tmp_path, monkeypatch):
    copy = shutil.copy2
    for files in range(len(list(live.storage.files()))):
        left = iter(range(files))

        def dying(source, target, left=left):
            copy(source, target)
            if next(left, None) is None:
                raise KeyboardInterrupt

        monkeypatch.setattr(shutil, "copy2", dying)
        with pytest.raises(KeyboardInterrupt):
            backup(out=(out := tmp_path / str(files)))
        for _ in range(2):
            with pytest.raises(PacelineError, match="incomplete backup"):
                embedded(out)
    assert files >= 4


def copy_as_released(live, out):
    """The database under its own name, with its hold and no record of its place, and then the objects."""
    out.mkdir()
    with closing(sqlite3.connect(live.settings.home / "paceline.db")) as source:
        source.execute("VACUUM INTO ?", [str(out / "paceline.db")])
    with closing(sqlite3.connect(out / "paceline.db")) as copy, copy:
        copy.execute("DELETE FROM fingerprints")
    shutil.copytree(live.settings.home / "objects", out / "objects")
    return out


@pytest.mark.parametrize("harm", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_released_backup_restores_only_with_every_object_whole(live, tmp_path, monkeypatch, harm):
    monkeypatch.setattr(restores, "BATCH", 1)
    add_dataset(live)
    for number, (key, *_) in enumerate(live.storage.files()):
        harm((out := copy_as_released(live, tmp_path / str(number))) / "objects" / key)
        for _ in range(2):
            with pytest.raises(PacelineError, match=f"incomplete backup.*{key}"):
                embedded(out)
    Services(Settings(home=out), timers=False).take_over(accept_missing=True)
    assert holds(embedded(out)) == holds(embedded(copy_as_released(live, tmp_path / "whole"))) == 0


def test_a_released_backup_that_was_stopped_within_its_database_is_not_taken_for_a_new_service(tmp_path):
    (tmp_path / "paceline.db").touch()
    with pytest.raises(PacelineError, match="incomplete backup"):
        embedded(tmp_path)


def test_a_service_that_restarts_keeps_its_own_hold_and_is_not_refused_for_an_object_that_it_lost(live):
    live.storage.delete("datasets")
    assert holds(embedded(live.settings.home)) == 1


@pytest.mark.parametrize("released", [False, True])
def test_a_clusters_restore_is_refused_until_its_objects_are_there_and_then_has_no_hold(compose, tmp_path, released):
    def migrated(database_url, store):
        settings = {"database_url": database_url, "storage_url": (tmp_path / store).as_uri(), "secret_key": "ours"}
        upgrade((service := Services(Settings(home=tmp_path, **settings), timers=False)).database)
        return service

    (live := migrated(url := compose.new_database(), "live")).take_over()
    garbage.hold(fill(live).database, "nightly", 900)
    live.take_over()
    assert holds(live) == 1
    if released:
        with live.database.write() as session:
            session.execute(delete(Fingerprint))
    dump = subprocess.run([program("pg_dump"), url], check=True, capture_output=True).stdout
    subprocess.run([program("psql"), url := compose.new_database()], input=dump, check=True, capture_output=True)
    shutil.copytree(tmp_path / "live/datasets", tmp_path / "copy/datasets")

    restored = migrated(url, "copy")
    with pytest.raises(PacelineError, match="incomplete backup"):
        restored.take_over()
    with pytest.raises(PacelineError, match="run `paceline migrate`"):
        restored.check_taken_over()
    shutil.copytree(tmp_path / "live", tmp_path / "copy", dirs_exist_ok=True)
    restored.take_over()
    restored.check_taken_over()
    assert (holds(restored), restored.secrets.values("admin", ["A"])) == (0, {"A": "a"})
    for service in (live, restored):
        service.database.engine.dispose()
