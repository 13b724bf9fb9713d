"""Downloading a large object in ranges."""

import io
import random
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import storage as storing
from paceline_control.storage import Storage, StorageError


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storing, "READ_BYTES", 10)
        yield Storage(tmp_path_factory.mktemp("objects").as_uri())


@settings(max_examples=30)
@given(size=st.integers(0, 300))
def test_an_object_of_any_size_comes_back_whole(storage, size):
    storage.put("a", io.BytesIO(content := random.Random(size).randbytes(size)))
    assert b"".join(storage.download("a", size)) == content


def test_ranges_travel_together_and_only_a_few_are_held(storage, monkeypatch):
    storage.put("b", io.BytesIO(content := random.Random(0).randbytes(400)))
    read, asked, four = storage._backend.read, [], threading.Barrier(4, timeout=20)

    def together(key, start, stop):
        asked.append(start)
        four.wait()
        time.sleep(0.01 if start % 20 == 0 else 0)  # so that they end out of order
        return read(key, start, stop)

    monkeypatch.setattr(storage._backend, "read", together)
    blocks = storage.download("b", 400)
    first = next(blocks)
    time.sleep(0.2)
    assert len(asked) <= 8
    assert first + b"".join(blocks) == content


def test_a_range_that_fails_is_an_outage(storage, monkeypatch):
    def read(key, start, stop):
        if start == 50:
            raise ConnectionResetError("reset")
        return bytes(stop - start)

    monkeypatch.setattr(storage._backend, "read", read)
    with pytest.raises(StorageError, match="reset"):
        list(storage.download("c", 400))
