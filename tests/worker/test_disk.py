import os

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
