"""Streams between two ends of a tunnel, joined by queues."""

import itertools
import queue
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.errors import PacelineError
from paceline.plane.tunnel import MAX_STREAMS, WINDOW_BYTES, Tunnel, in_background
from paceline.plane.visits import MAX_MESSAGE_BYTES
from tests.harness.processes import until


def taking_from(messages):
    def receive():
        with suppress(queue.Empty):
            return messages.get(timeout=0.05)
        return b""

    return receive


@contextmanager
def ends(loses=lambda: False):
    def putting_in(messages):
        def send(message):
            assert len(message) <= MAX_MESSAGE_BYTES
            return loses() or not messages.put(message)

        return send

    up, down = queue.Queue(), queue.Queue()
    both = Tunnel(putting_in(up), taking_from(down)), Tunnel(putting_in(down), taking_from(up))
    try:
        yield both
    finally:
        for each in both:
            each.end(PacelineError("done"))


def whole(stream):
    return b"".join(iter(stream.read, b""))


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 2 * WINDOW_BYTES), max_size=3), min_size=1, max_size=4), st.randoms())
def test_each_stream_delivers_what_was_written_to_it_in_order(sizes, random):
    writes = [[random.randbytes(61) * (size // 61) for size in each] for each in sizes]

    def write(stream, blocks):
        for block in blocks:
            stream.write(block)
        stream.close()

    with ends() as (client, worker), ThreadPoolExecutor(4) as threads:
        for blocks in writes:
            in_background(write, client.open(), blocks)
        assert list(threads.map(whole, [worker.accept() for _ in writes])) == list(map(b"".join, writes))


def test_a_stream_that_nobody_reads_holds_one_window_and_holds_up_no_other():
    with ends() as (client, worker):
        writing = in_background(client.open().write, bytes(5 * WINDOW_BYTES))
        stuck = worker.accept()
        until(lambda: len(stuck.unread) == WINDOW_BYTES)
        client.open().write(b"past")
        assert (worker.accept().read(), len(stuck.unread), writing.is_alive()) == (b"past", WINDOW_BYTES, True)
        stuck.close()
        until(lambda: not writing.is_alive())


def test_a_stream_past_the_limit_waits_until_both_ends_have_closed_one():
    with ends() as (client, worker):
        first, *_ = (client.open() for _ in range(MAX_STREAMS))
        first.close()
        opening, theirs = in_background(client.open), worker.accept()
        assert (whole(theirs), opening.is_alive()) == (b"", True)
        theirs.close()
        until(lambda: not opening.is_alive())
        assert [worker.accept() for _ in range(MAX_STREAMS)]


def test_a_lost_message_ends_the_tunnel_and_leaves_no_gap_in_a_stream():
    sent = itertools.count()
    with ends(loses=lambda: next(sent) == 1) as (client, worker):
        stream = client.open()
        theirs = worker.accept()
        stream.write(b"a" * WINDOW_BYTES)
        assert (whole(theirs), "a message was lost" in str(worker.error)) == (b"", True)


def frame(signal, number, data=b""):
    return struct.pack("!BQI", signal, number, len(data)) + data


@pytest.mark.parametrize(
    "frames",
    [
        b"\1",
        frame(1, 0, b"to no stream"),
        b"".join(frame(0, number) for number in range(MAX_STREAMS + 1)),
        frame(0, 0) + frame(1, 0, bytes(WINDOW_BYTES + 1)),
    ],
    ids=["cut short", "no such stream", "too many streams", "past the window"],
)
def test_an_end_that_ignores_the_limits_is_cut_off(frames):
    (messages := queue.Queue()).put(bytes(8) + frames)
    tunnel = Tunnel(lambda _: True, taking_from(messages))
    assert "does not keep to the protocol" in str(until(lambda: tunnel.error))
