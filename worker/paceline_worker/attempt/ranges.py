"""Reads a large object in several ranges at once, as S3 limits the speed of each request."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

RANGE_BYTES = 1 << 22
RANGES_AT_ONCE = 8


def in_ranges(read: Callable[[int, int], bytes], size: int) -> Iterator[bytes]:
    """A whole object's blocks, in order. The next few are fetched meanwhile, and never more."""
    if size <= RANGE_BYTES:
        yield read(0, size)
        return
    threads, coming = ThreadPoolExecutor(RANGES_AT_ONCE, thread_name_prefix="download"), deque[Future[bytes]]()
    try:
        for offset in range(0, size, RANGE_BYTES):
            coming.append(threads.submit(read, offset, min(size, offset + RANGE_BYTES)))
            if len(coming) == RANGES_AT_ONCE:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # a reader that gives up does not wait out a timeout
