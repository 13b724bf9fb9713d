import hashlib

import pytest

from paceline_control.plane import StorePlane
from paceline_worker.disk import Disk
from paceline_worker.purging import purge
from tests.control.test_restores import add_code, add_dataset
from tests.control.test_secret_key import embedded


@pytest.fixture
def store(tmp_path):
    return embedded(tmp_path / "service")


def cache(disk, key, *names):
    with disk.cached(key) as folder:
        for name in names or ["file"]:
            (folder / name).touch()


def test_a_dataset_stays_while_another_has_its_bytes_or_a_job_holds_it_and_then_goes(store, tmp_path):
    first, second, disk = add_dataset(store), add_dataset(store), Disk(tmp_path / "worker", 1 << 30)
    others, its = {"kernels", "builtin-wine"}, {f"{first.sha256}-1{each}" for each in ("", "-sandboxed-ab", "-ab-0")}
    for key in others | its:
        cache(disk, key)

    def left():
        purge(disk, StorePlane(store))
        return set(disk.keys()) - others

    store.datasets.delete("admin", first.id)
    assert left() == its
    with disk.cached(held := f"{first.sha256}-1"):
        store.datasets.delete("admin", second.id)
        assert left() == {held}
    assert (left(), set(disk.keys())) == (set(), others)


def test_of_deleted_code_the_files_go_that_no_other_version_has_though_their_owner_runs_a_job(store, tmp_path):
    old = add_code(store, "ds-01", train=b"same", key=b"private")
    new, disk = add_code(store, "ds-02", train=b"same"), Disk(tmp_path / "worker", 1 << 30)
    same, private = (hashlib.sha256(each).hexdigest() for each in (b"same", b"private"))
    cache(disk, "code-ab", same, private)
    store.datasets.delete("admin", old.id)
    for running, expected in ((old, {same, private}), (new, {same})):
        with disk.cached("code-ab"), disk.cached(f"{running.sha256}-code"):
            purge(disk, StorePlane(store))
        assert {path.name for path in disk.files("code-ab")} == expected
