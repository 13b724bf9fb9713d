"""The cache of blocks that a worker's ranks share."""

import os
from concurrent.futures import ThreadPoolExecutor

from paceline_trainers.data.streaming.block_cache import BlockCache
from tests.trainers.streaming.shards import size_of


def test_it_drops_what_was_used_longest_ago(tmp_path):
    cache = BlockCache(tmp_path, 350)
    for age, key in enumerate("abc"):
        cache.put(key, key.encode() * 100)
        os.utime(tmp_path / "blocks" / key, (age, age))
    cache.get("a")
    cache.put("d", b"d" * 100)
    cache.put("too large", b"e" * 351)
    assert sorted(each.name for each in (tmp_path / "blocks").iterdir()) == ["a", "c", "d"]
    assert bytes(cache.get("c", mapped_up_to=100)) == b"c" * 100


def test_writers_at_once_keep_to_the_limit_and_read_whole_entries(tmp_path):
    def use(number):
        cache, data = BlockCache(tmp_path, 10_000), bytes([number % 50]) * (500 + 20 * (number % 50))
        cache.put(key := str(number % 50), data)
        found = cache.get(key, mapped_up_to=1000)
        return found is None or bytes(found) == data

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, range(300)))
    assert 0 < size_of(tmp_path / "blocks") <= 10_000
