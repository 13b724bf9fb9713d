"""Makes a server's start quicker."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """A quarter of a large import's time goes to collections that find no garbage. Later ones skip what it made."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
