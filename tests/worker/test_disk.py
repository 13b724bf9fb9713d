import os
import subprocess
from types import SimpleNamespace

from paceline_worker.disk import Disk


def test_the_cache_evicts_what_was_longest_unused_but_nothing_that_is_held(tmp_path):
    disk = Disk(tmp_path, cache_bytes=250)
    for age, name in enumerate(["newest", "newer", "older", "oldest"]):
        with disk.cached(name) as folder:
            (folder / "data").write_bytes(bytes(100))
        os.utime(tmp_path / "cache" / f"{name}.lock", (1000 - age, 1000 - age))
    with disk.cached("oldest"):
        os.utime(tmp_path / "cache" / "oldest.lock", (0, 0))
        disk.tidy()
    assert {path.parent.name for path in tmp_path.glob("cache/*/data")} == {"newest", "oldest"}


def test_tidying_spares_the_scratch_of_a_live_attempt(tmp_path):
    disk = Disk(tmp_path, cache_bytes=0)
    with disk.scratch("live") as folder:
        Disk(tmp_path, cache_bytes=0).tidy()
        assert folder.exists()
    assert not list((tmp_path / "scratch").iterdir())


def test_room_is_made_by_evicting_the_oldest_unused_folders_and_never_in_vain(tmp_path, monkeypatch):
    def used():
        return sum(path.stat().st_size for path in tmp_path.rglob("file"))

    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=550 - used(), total=1000))
    disk = Disk(tmp_path, cache_bytes=1000)
    for age, key in enumerate(("newer", "older", "own", "held")):
        with disk.cached(key) as folder:
            (folder / "file").write_bytes(bytes(100))
        os.utime(f"{folder}.lock", (9 - age, 9 - age))
    disk.tidy()
    with disk.cached("held"):
        assert (disk.room, disk.make_room(501, ("own",)), len(disk.keys())) == (500, 500, 4)
        assert (disk.make_room(250, ("own",)), set(disk.keys())) == (300, {"newer", "own", "held"})
        assert (disk.make_room(450, ("own",)), set(disk.keys())) == (400, {"own", "held"})


def test_scratch_is_removed_however_deep_and_locked_a_job_has_left_it(tmp_path):
    with Disk(tmp_path, 1000).scratch() as scratch:
        subprocess.run(["mkdir", "-p", "d/" * 1500, "locked/below"], cwd=scratch, check=True)
        (scratch / "locked").chmod(0)
    assert not scratch.exists()
