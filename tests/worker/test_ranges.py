"""Downloading a large object in ranges."""

import random
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline_worker.attempt import ranges
from paceline_worker.attempt.ranges import in_ranges


@pytest.fixture(scope="module", autouse=True)
def small_ranges():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranges, "RANGE_BYTES", 10)
        yield


@settings(max_examples=30)
@given(st.binary(max_size=300))
def test_an_object_of_any_size_comes_back_whole(content):
    assert b"".join(in_ranges(lambda start, stop: content[start:stop], len(content))) == content


def test_ranges_travel_together_and_only_a_few_are_held():
    content, asked, four = random.Random(0).randbytes(400), [], threading.Barrier(4, timeout=20)

    def together(start, stop):
        asked.append(start)
        four.wait()
        time.sleep(0.01 if start % 20 == 0 else 0)  # so that they end out of order
        return content[start:stop]

    blocks = in_ranges(together, 400)
    first = next(blocks)
    time.sleep(0.2)
    assert len(asked) <= 8
    assert first + b"".join(blocks) == content


def test_a_range_that_fails_ends_the_download():
    def read(start, stop):
        if start == 50:
            raise ConnectionResetError("reset")
        return bytes(stop - start)

    with pytest.raises(ConnectionResetError):
        list(in_ranges(read, 400))
